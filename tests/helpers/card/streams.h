// Which work on the card is ordered before which, and the races between the rest.
//
// Each stream counts its work, and knows up to which count every other stream must have finished before it goes on.
// So a missing wait is reported at any timing.
#pragma once
#include <chrono>
#include <cstring>
#include <list>
#include <map>
#include <thread>

#include "state.h"

constexpr int STREAMS = 32;

// A point in a stream's work. Python holds one for each event.
struct Mark {
  double time;  // by the monotonic clock, when a hollow card gets there
  int64_t done[STREAMS];

  void include(const Mark& other) {
    time = std::max(time, other.time);
    for (int s = 0; s < STREAMS; ++s) done[s] = std::max(done[s], other.done[s]);
  }
};
inline Mark end_of[STREAMS];
inline Mark seen_by_host;  // all that any thread has waited for
inline thread_local int stream = 0;

inline double now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

inline void race(const std::string& what) {
  if (!state.races++) snprintf(state.first_race, sizeof state.first_race, "%s", what.c_str());
}

// Whether that piece of the other stream's work ends before whatever this one is given next.
inline bool is_before(int other, int64_t count, int own) {
  return count <= end_of[own].done[other] || count <= seen_by_host.done[other];
}

// ---- The card's memory ----

// For one block, the last read and the last write by each stream.
struct Uses {
  int64_t read[STREAMS] = {}, written[STREAMS] = {};

  bool would_race(int own, bool writes) const {
    for (int other = 0; other < STREAMS; ++other) {
      if (!is_before(other, writes ? std::max(read[other], written[other]) : written[other], own)) return true;
    }
    return false;
  }
};

// ---- Pinned memory on the host ----

inline std::map<const char*, size_t> pinned;

inline bool is_pinned_by_hand(const Tensor& tensor) {
  Lock lock(guard_of_state);
  auto* address = static_cast<const char*>(tensor.const_data_ptr());
  auto after = pinned.upper_bound(address);
  return after != pinned.begin() && address < std::prev(after)->first + std::prev(after)->second;
}

// A copy to or from pinned memory that the host has not waited for. Its bytes move at once. So that the host cannot
// use them early, those that it writes are inverted until it has ended, and those that it reads must stay the same.
struct OpenCopy {
  char* start;
  size_t size;
  bool writes;
  int stream;
  int64_t count;
  size_t digest = 0;

  void begin() {
    if (state.is_hollow) return;
    writes ? invert() : void(digest = digest_now());
  }

  void end() {
    if (state.is_hollow) return;
    if (writes) invert();
    if (!writes && digest != digest_now()) race("the host wrote to pinned memory while a copy was reading it");
  }

  bool overlaps(const char* other, size_t other_size) const {
    return start < other + other_size && other < start + size;
  }

  void invert() {
    for (size_t i = 0; i < size; ++i) start[i] = ~start[i];
  }

  size_t digest_now() const { return std::hash<std::string_view>()({start, size}); }
};
inline std::list<OpenCopy> open_copies;

template <typename Test>
void end_copies_if(Test&& is_over) {
  open_copies.remove_if([&](OpenCopy& copy) {
    if (!is_over(copy)) return false;
    copy.end();
    return true;
  });
}

// Call it before this thread's stream uses these bytes of pinned memory.
inline void check_pinned_bytes(const char* start, size_t size, bool writes) {
  end_copies_if([&](OpenCopy& copy) {
    if (!copy.overlaps(start, size) || !(writes || copy.writes)) return false;
    if (!is_before(copy.stream, copy.count, stream)) race("a copy began while another was using its pinned memory");
    return true;
  });
}

// The host waits until the card has reached this mark.
inline void wait_for(const Mark& mark) {
  if (double left = mark.time - now(); left > 0) std::this_thread::sleep_for(std::chrono::duration<double>(left));
  Lock lock(guard_of_state);
  seen_by_host.include(mark);
  end_copies_if([](OpenCopy& copy) { return copy.count <= seen_by_host.done[copy.stream]; });
}

// ---- For Python ----

extern "C" int current_stream() { return stream; }

extern "C" void set_stream(int index) { stream = index; }

extern "C" void record(int index, Mark* mark) {
  Lock lock(guard_of_state);
  *mark = end_of[index];
  mark->time = state.is_hollow ? std::max(mark->time, now()) : 0;
}

extern "C" void make_stream_wait(int index, const Mark* mark) {
  Lock lock(guard_of_state);
  end_of[index].include(*mark);
}

extern "C" void make_host_wait(const Mark* mark) { wait_for(*mark); }

extern "C" void pin(const char* start, size_t size) {
  Lock lock(guard_of_state);
  pinned[start] = size;
}

// Returns how many bytes were pinned there.
extern "C" size_t unpin(const char* start) {
  Lock lock(guard_of_state);
  size_t size = pinned[start];
  pinned.erase(start);
  end_copies_if([&](OpenCopy& copy) {
    if (copy.overlaps(start, size)) race("pinned memory was freed while a copy was using it");
    return copy.overlaps(start, size);
  });
  return size;
}
