// What the card counts, and how fast it is.
#pragma once
#include <ATen/ATen.h>

#include <mutex>

using at::Tensor;
inline const c10::Device CARD(c10::kCUDA, 0);

// Python reads and writes this through the class of the same name.
struct State {
  int64_t is_hollow, allocated, peak, capacity, bytes_in, bytes_out, kernels, races;
  double kernel_seconds, own_seconds;  // the latter are the host's, spent in playing the card
  double half_flops, float_flops, attention_flops, memory_rate, pinned_rate, pageable_rate, shortest_kernel;
  char first_race[200];
};
inline State state;

inline std::recursive_mutex guard_of_state;
using Lock = std::lock_guard<std::recursive_mutex>;

// A tensor that a kernel or a copy uses.
struct Access {
  Tensor tensor;
  bool writes;
};
