// Gives a CPU-only build of torch a "cuda" device: a memory of its own, on which the CPU's kernels run.
#include <ATen/ATen.h>
#include <ATen/EmptyTensor.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <cstring>
#include <mutex>

namespace {
using at::Tensor;
const c10::Device CARD(c10::kCUDA, 0);
const c10::DispatchKeySet ON_THE_CARD(c10::DispatchKey::CUDA);

// ---- Memory ----

// Python reads and writes these through the class of the same name.
struct Counters {
  int64_t allocated, peak, capacity, bytes_in, bytes_out;
} counters;
std::mutex counting;

// CUDA's allocator also rounds to this. One such unit before each block holds the block's size.
constexpr int64_t ALIGNMENT = 512;

struct CardAllocator : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    int64_t size = (bytes + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
    reserve(size);
    auto* block = static_cast<char*>(std::aligned_alloc(ALIGNMENT, ALIGNMENT + size));
    *reinterpret_cast<int64_t*>(block) = size;
    std::memset(block + ALIGNMENT, 0xFF, size);  // NaN, so that a read before the first write shows
    return {block + ALIGNMENT, block, release, CARD};
  }

  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }

  static void reserve(int64_t size) {
    std::lock_guard<std::mutex> lock(counting);
    TORCH_CHECK_WITH(OutOfMemoryError, counters.allocated + size <= counters.capacity,
                     "CUDA out of memory. Tried to allocate ", size, " bytes on the simulated card.");
    counters.allocated += size;
    counters.peak = std::max(counters.peak, counters.allocated);
  }

  static void release(void* block) {
    std::lock_guard<std::mutex> lock(counting);
    counters.allocated -= *static_cast<int64_t*>(block);
    std::free(block);
  }
} allocator;

// A CPU tensor over the same bytes.
Tensor as_host_tensor(const Tensor& tensor) {
  if (!tensor.is_cuda()) return tensor;
  return at::from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(), tensor.options().device(c10::kCPU));
}

void grow_storage_to_fit(const Tensor& tensor) {
  if (!tensor.numel()) return;
  auto& storage = tensor.storage();
  size_t bytes =
      at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize(), tensor.storage_offset());
  if (bytes <= storage.nbytes()) return;
  auto larger = allocator.allocate(bytes);
  std::memcpy(larger.get(), storage.data(), storage.nbytes());
  storage.set_data_ptr_noswap(std::move(larger));
  storage.set_nbytes(bytes);
}

// ---- The operators that allocate or copy ----

Tensor empty(at::IntArrayRef size, std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
             std::optional<at::Device>, std::optional<bool>, std::optional<at::MemoryFormat> format) {
  return at::detail::empty_generic(size, &allocator, ON_THE_CARD, c10::dtype_or_default(dtype), format);
}

Tensor empty_strided(at::IntArrayRef size, at::IntArrayRef stride, std::optional<at::ScalarType> dtype,
                     std::optional<at::Layout>, std::optional<at::Device>, std::optional<bool>) {
  return at::detail::empty_strided_generic(size, stride, &allocator, ON_THE_CARD, c10::dtype_or_default(dtype));
}

Tensor& copy_(Tensor& to, const Tensor& from, bool) {
  if (to.is_cuda() != from.is_cuda()) {
    std::lock_guard<std::mutex> lock(counting);
    (to.is_cuda() ? counters.bytes_in : counters.bytes_out) += to.nbytes();
  }
  if (to.numel()) as_host_tensor(to).copy_(as_host_tensor(from));
  return to;
}

const Tensor& resize_(const Tensor& self, at::IntArrayRef size, std::optional<at::MemoryFormat>) {
  if (self.sizes() != size) {
    self.unsafeGetTensorImpl()->set_sizes_contiguous(size);
    grow_storage_to_fit(self);
  }
  return self;
}

Tensor& set_(Tensor& self, c10::Storage storage, int64_t offset, at::IntArrayRef size, at::IntArrayRef stride) {
  auto* impl = self.unsafeGetTensorImpl();
  impl->set_storage_keep_dtype(std::move(storage));
  impl->set_storage_offset(offset);
  if (stride.empty()) {
    impl->set_sizes_contiguous(size);
  } else {
    impl->set_sizes_and_strides(size, stride);
  }
  grow_storage_to_fit(self);
  return self;
}

// ---- Every other operator ----

// One call of a CPU kernel on the card's memory.
class CpuCall {
 public:
  explicit CpuCall(const c10::FunctionSchema& schema) : schema(schema) {}

  void convert_argument(c10::IValue& value, bool is_written) {
    if (value.isTensor()) {
      value = for_the_cpu(value.toTensor(), is_written);
    } else if (value.isTensorList()) {
      auto tensors = value.toTensorVector();
      for (auto& tensor : tensors) tensor = for_the_cpu(tensor, is_written);
      value = tensors;
    } else if (value.isOptionalTensorList()) {
      // The indices of x[...], which a real card also takes from the host.
      c10::List<std::optional<Tensor>> indices;
      for (const c10::IValue& index : value.toListRef()) {
        indices.push_back(index.isTensor() ? std::optional(as_host_tensor(index.toTensor())) : std::nullopt);
      }
      value = indices;
    } else if (value.isDevice()) {
      value = c10::Device(c10::kCPU);
    }
  }

  void convert_result(c10::IValue& value) {
    if (value.isTensor()) {
      value = for_the_card(value.toTensor());
    } else if (value.isTensorList()) {
      auto tensors = value.toTensorVector();
      for (auto& tensor : tensors) tensor = for_the_card(tensor);
      value = tensors;
    }
  }

 private:
  const c10::FunctionSchema& schema;
  std::vector<std::pair<Tensor, Tensor>> converted;  // each CPU stand-in, with the card's tensor

  Tensor for_the_cpu(const Tensor& tensor, bool is_written) {
    if (!tensor.defined()) return tensor;
    if (!tensor.is_cuda()) {
      TORCH_CHECK(!tensor.dim(), "Expected all tensors to be on the same device, but found cuda:0 and cpu (in ",
                  schema.name(), ", a host tensor of shape ", tensor.sizes(), ")");
      return tensor;
    }
    // The kernel will resize an empty `out`, which it cannot do to borrowed memory.
    bool will_grow = is_written && !tensor.numel();
    auto stand_in = will_grow ? at::empty(tensor.sizes(), tensor.options().device(c10::kCPU)) : as_host_tensor(tensor);
    converted.emplace_back(stand_in, tensor);
    return stand_in;
  }

  Tensor for_the_card(const Tensor& result) {
    if (!result.defined()) return result;
    for (auto& [stand_in, real] : converted) {
      if (!stand_in.is_same(result)) continue;
      return stand_in.data_ptr() == real.data_ptr() ? real : filled_from(real, stand_in);
    }
    return filled_from(empty_strided(result.sizes(), result.strides(), result.scalar_type(), {}, {}, {}), result);
  }

  // Not counted as a copy: on a real card the result would have been made there.
  static Tensor filled_from(const Tensor& to, const Tensor& from) {
    if (to.sizes() != from.sizes()) to.resize_(from.sizes());
    if (to.numel()) as_host_tensor(to).copy_(from);
    return to;
  }
};

void run_on_the_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& arguments = op.schema().arguments();
  CpuCall call(op.schema());
  size_t first = stack->size() - arguments.size();
  for (size_t i = 0; i < arguments.size(); ++i) {
    const auto* alias = arguments[i].alias_info();
    call.convert_argument((*stack)[first + i], alias && alias->isWrite());
  }
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
  for (size_t i = first; i < stack->size(); ++i) call.convert_result((*stack)[i]);
}

// ---- What torch asks about the device ----

struct Guard : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return c10::kCUDA; }
  c10::Device exchangeDevice(c10::Device) const override { return CARD; }
  c10::Device getDevice() const override { return CARD; }
  void setDevice(c10::Device) const override {}
  void uncheckedSetDevice(c10::Device) const noexcept override {}
  c10::Stream getStream(c10::Device) const override { return c10::Stream(c10::Stream::DEFAULT, CARD); }
  c10::Stream getDefaultStream(c10::Device) const override { return getStream(CARD); }
  c10::Stream exchangeStream(c10::Stream) const override { return getStream(CARD); }
  c10::DeviceIndex deviceCount() const noexcept override { return 1; }
  void record(void**, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void synchronizeStream(const c10::Stream&) const override {}
  void synchronizeDevice(c10::DeviceIndex) const override {}
} guard;

struct Hooks : at::CUDAHooksInterface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  c10::DeviceIndex deviceCount() const override { return 1; }
  int getNumGPUs() const override { return 1; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }
};
}  // namespace

TORCH_LIBRARY_IMPL(aten, CUDA, m) {
  m.impl("empty.memory_format", empty);
  m.impl("empty_strided", empty_strided);
  m.impl("copy_", copy_);
  m.impl("resize_", resize_);
  m.impl("set_.source_Storage_storage_offset", set_);
  m.impl("record_stream", [](Tensor&, c10::Stream) {});

  // These touch no data, so torch's own serve any device.
  m.impl("set_.source_Storage", TORCH_FN(static_cast<Tensor& (&)(Tensor&, c10::Storage)>(at::native::set_)));
  m.impl("set_.source_Tensor", at::native::set_tensor_);
  m.impl("is_set_to", at::native::is_set_to);
  m.impl("as_strided", at::native::as_strided_tensorimpl);
  m.impl("view", at::native::view);
  m.impl("_reshape_alias", at::native::_reshape_alias);
  m.impl("unfold", at::native::unfold);
  m.impl("view_as_real", at::native::view_as_real);
  m.impl("view_as_complex", at::native::view_as_complex);

  // These would pick a kernel that only CUDA has.
  m.impl("convolution", torch::CppFunction::makeFromBoxedFunction<&run_on_the_cpu>());
  m.impl("convolution_backward", torch::CppFunction::makeFromBoxedFunction<&run_on_the_cpu>());
}

TORCH_LIBRARY_IMPL(_, CUDA, m) { m.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_the_cpu>()); }

extern "C" Counters* install() {
  c10::SetAllocator(c10::kCUDA, &allocator);
  c10::impl::registerDeviceGuard(c10::kCUDA, &guard);
  // torch has made its own stand-in for the hooks already, so ours are built in its place.
  new (const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks())) Hooks;
  return &counters;
}
