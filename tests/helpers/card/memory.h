// The card's memory, and the queueing of work on it.
#pragma once
#include <ATen/EmptyTensor.h>
#include <sys/mman.h>

#include "streams.h"

constexpr int64_t ALIGNMENT = 512;       // CUDA's allocator also rounds to this
constexpr int64_t LEAST_MAPPED = 65536;  // on a hollow card

struct Block {
  void* data;
  int64_t size;
  int owner;  // the stream on which it was allocated
  Uses uses;

  bool is_mapped() const { return state.is_hollow && size >= LEAST_MAPPED; }
};

struct CardAllocator : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    int64_t size = (bytes + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
    Lock lock(guard_of_state);
    TORCH_CHECK_WITH(OutOfMemoryError, state.allocated + size <= state.capacity,
                     "CUDA out of memory. Tried to allocate ", size, " bytes on the simulated card.");
    state.allocated += size;
    state.peak = std::max(state.peak, state.allocated);
    auto* block = new Block{nullptr, size, stream};
    if (block->is_mapped()) {  // pages that nothing writes take no memory, and read as zeros
      block->data = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    } else {  // 0xFF is NaN, so that a read before the first write shows
      block->data = std::memset(std::aligned_alloc(ALIGNMENT, size + ALIGNMENT), state.is_hollow ? 0 : 0xFF, size);
    }
    // As with CUDA's caching allocator, this stream's queued kernels may still use the memory under its old name.
    block->uses.written[stream] = end_of[stream].done[stream];
    return {block->data, block, release, CARD};
  }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    if (!state.is_hollow) default_copy_data(to, from, bytes);
  }

  static void release(void* context) {
    auto* block = static_cast<Block*>(context);
    {
      Lock lock(guard_of_state);
      state.allocated -= block->size;
      if (block->size && block->uses.would_race(block->owner, true)) {
        race("memory was freed while another stream was using it");
      }
    }
    block->is_mapped() ? void(munmap(block->data, block->size)) : std::free(block->data);
    delete block;
  }
};
inline CardAllocator allocator;

// Queues work on this thread's stream, and returns the mark of its end. A copy also queues for its `link`.
inline Mark enqueue(std::string_view name, const std::vector<Access>& accesses, double seconds, double* link = nullptr) {
  Lock lock(guard_of_state);
  Mark& end = end_of[stream];
  int64_t count = ++end.done[stream];
  for (auto& [tensor, writes] : accesses) {
    auto& memory = tensor.storage().data_ptr();
    if (!tensor.numel() || memory.get_deleter() != CardAllocator::release) continue;
    Uses& uses = static_cast<Block*>(memory.get_context())->uses;
    if (uses.would_race(stream, writes)) race(std::string(name) + " began while another stream was using its memory");
    (writes ? uses.written : uses.read)[stream] = count;
  }
  if (!link) ++state.kernels;
  if (state.is_hollow) {
    end.time = std::max({now(), end.time, link ? *link : 0}) + seconds;
    link ? void(*link = end.time) : void(state.kernel_seconds += seconds);
  }
  return end;
}

// A CPU tensor over the same bytes.
inline Tensor as_host_tensor(const Tensor& tensor) {
  if (!tensor.is_cuda()) return tensor;
  return at::from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(), tensor.options().device(c10::kCPU));
}

inline void grow_storage_to_fit(const Tensor& tensor) {
  if (!tensor.numel()) return;
  auto& storage = tensor.storage();
  size_t bytes =
      at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize(), tensor.storage_offset());
  if (bytes <= storage.nbytes()) return;
  auto larger = allocator.allocate(bytes);
  if (!state.is_hollow || storage.nbytes() < LEAST_MAPPED) std::memcpy(larger.get(), storage.data(), storage.nbytes());
  storage.set_data_ptr_noswap(std::move(larger));
  storage.set_nbytes(bytes);
}
