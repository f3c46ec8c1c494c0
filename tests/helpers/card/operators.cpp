// Gives a CPU-only build of torch a "cuda" device: a memory of its own, on which the CPU's kernels run.
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include "hollow.h"
#include "memory.h"

namespace {
const c10::DispatchKeySet ON_THE_CARD(c10::DispatchKey::CUDA);

// ---- The operators that allocate or copy ----

Tensor empty(at::IntArrayRef size, std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
             std::optional<at::Device>, std::optional<bool>, std::optional<at::MemoryFormat> format) {
  return at::detail::empty_generic(size, &allocator, ON_THE_CARD, c10::dtype_or_default(dtype), format);
}

Tensor empty_strided(at::IntArrayRef size, at::IntArrayRef stride, std::optional<at::ScalarType> dtype,
                     std::optional<at::Layout>, std::optional<at::Device>, std::optional<bool>) {
  return at::detail::empty_strided_generic(size, stride, &allocator, ON_THE_CARD, c10::dtype_or_default(dtype));
}

void copy_values(const Tensor& to, const Tensor& from) { as_host_tensor(to).copy_(as_host_tensor(from)); }

void copy_over_the_link(const Tensor& to, const Tensor& from, bool non_blocking) {
  static double link_free_at[2];  // to the host, and to the card
  const Tensor& on_host = to.is_cuda() ? from : to;
  bool is_watched = is_pinned_by_hand(on_host) && on_host.is_contiguous();
  // torch's own pinned memory cannot be told from the rest here, so a small copy that does not block counts as pinned.
  bool is_pinned = is_watched || (non_blocking && (!to.is_cuda() || to.nbytes() < 1 << 20));
  auto* start = static_cast<char*>(on_host.data_ptr());
  if (is_watched) {
    Lock lock(guard_of_state);
    check_pinned_bytes(start, on_host.nbytes(), !to.is_cuda());
  }
  if (!is_hollow(to) || !(to.is_cuda() || is_watched)) copy_values(to, from);

  double rate = is_pinned ? state.pinned_rate : state.pageable_rate;
  double seconds = state.is_hollow ? state.shortest_kernel + to.nbytes() / rate : 0;
  Mark end = enqueue("a copy", {{to, true}, {from, false}}, seconds, &link_free_at[to.is_cuda()]);
  {
    Lock lock(guard_of_state);
    (to.is_cuda() ? state.bytes_in : state.bytes_out) += to.nbytes();
    if (is_watched) {
      open_copies.push_back({start, on_host.nbytes(), !to.is_cuda(), stream, end.done[stream]});
      open_copies.back().begin();
    }
  }
  if (!non_blocking || !is_pinned) wait_for(end);
}

Tensor& copy_(Tensor& to, const Tensor& from, bool non_blocking) {
  if (!to.numel()) return to;
  if (to.is_cuda() != from.is_cuda()) {
    copy_over_the_link(to, from, non_blocking);
    return to;
  }
  if (!is_hollow(to) && !is_hollow(from)) copy_values(to, from);
  std::vector<Access> accesses{{to, true}, {from, false}};
  enqueue("copy_", accesses, seconds_of("copy_", accesses));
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

// One call of an operator on the card.
class Kernel {
 public:
  Kernel(const c10::OperatorHandle& op, torch::jit::Stack* stack)
      : op(op), arguments(torch::jit::pop(*stack, op.schema().arguments().size())) {
    std::string_view qualified = op.schema().name();
    name = qualified.substr(qualified.find("::") + 2);
    for (size_t i = 0; i < arguments.size(); ++i) note_argument(i);
  }

  std::vector<c10::IValue> run() {
    bool blocks = makes_the_host_wait();
    double began = now();
    auto results = has_hollow_argument && !blocks ? find_shapes() : compute();
    Mark end = enqueue(name, accesses, seconds_of(name, accesses));
    {
      Lock lock(guard_of_state);
      state.own_seconds += now() - began;
    }
    if (blocks) wait_for(end);
    return results;
  }

 private:
  const c10::OperatorHandle& op;
  std::string_view name;
  std::vector<c10::IValue> arguments, written;
  std::vector<Access> accesses;
  std::vector<std::pair<Tensor, Tensor>> stand_ins;  // each on the CPU, with the card's tensor
  bool has_hollow_argument = false, has_empty_out = false;

  bool is_written(size_t i) const {
    const auto* alias = op.schema().arguments()[i].alias_info();
    return alias && alias->isWrite();
  }

  void note_argument(size_t i) {
    bool writes = is_written(i);
    if (writes) written.push_back(arguments[i]);
    auto note = [&](const Tensor& tensor) {
      bool is_index = arguments[i].isOptionalTensorList();  // of x[...], which a real card also takes from the host
      TORCH_CHECK(tensor.is_cuda() || !tensor.dim() || is_index,
                  "Expected all tensors to be on the same device, but found cuda:0 and cpu (in ", name,
                  ", a host tensor of shape ", tensor.sizes(), ")");
      accesses.push_back({tensor, writes});
      has_hollow_argument |= is_hollow(tensor);
      has_empty_out |= writes && !tensor.numel();
      return tensor;
    };
    map_tensors(arguments[i], note, CARD);
  }

  // Whether the host needs a value from the card, as the result or as its shape.
  bool makes_the_host_wait() const {
    auto is_mask = [](const Access& access) { return access.tensor.scalar_type() == at::kBool; };
    if (name == "index") return std::any_of(accesses.begin() + 1, accesses.end(), is_mask);
    return name == "_local_scalar_dense" || name == "nonzero" || name == "equal" || name == "masked_select" ||
           name == "bincount" || name.find("unique") != name.npos;
  }

  Tensor new_result_like(const Tensor& tensor) {
    accesses.push_back({empty_strided(tensor.sizes(), tensor.strides(), tensor.scalar_type(), {}, {}, {}), true});
    return accesses.back().tensor;
  }

  // Results of the right shapes, whose values mean nothing.
  std::vector<c10::IValue> find_shapes() {
    std::vector<c10::IValue> results;
    if (written.empty()) {
      auto on_the_card = [&](const Tensor& tensor) { return new_result_like(tensor); };
      for (auto& shape : shapes_of(op, arguments)) results.push_back(map_tensors(shape, on_the_card, CARD));
      return results;
    }
    results.assign(written.end() - std::min(written.size(), op.schema().returns().size()), written.end());
    for (size_t i = 0; has_empty_out && i < results.size(); ++i) {
      resize_(results[i].toTensor(), shapes_of(op, arguments)[i].toTensor().sizes(), {});
    }
    return results;
  }

  std::vector<c10::IValue> compute() {
    torch::jit::Stack stack;
    for (size_t i = 0; i < arguments.size(); ++i) {
      auto stand_in = [&](const Tensor& tensor) { return for_the_cpu(tensor, is_written(i)); };
      stack.push_back(map_tensors(arguments[i], stand_in, c10::kCPU));
    }
    op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &stack);
    for (auto& value : stack) value = map_tensors(value, [&](const Tensor& result) { return for_the_card(result); }, CARD);
    return stack;
  }

  Tensor for_the_cpu(const Tensor& tensor, bool is_written) {
    if (!tensor.is_cuda()) return tensor;
    // The kernel will resize an empty `out`, which it cannot do to borrowed memory.
    bool will_grow = is_written && !tensor.numel();
    auto stand_in = will_grow ? at::empty(tensor.sizes(), tensor.options().device(c10::kCPU)) : as_host_tensor(tensor);
    stand_ins.emplace_back(stand_in, tensor);
    return stand_in;
  }

  Tensor for_the_card(const Tensor& result) {
    for (auto& [stand_in, real] : stand_ins) {
      if (!stand_in.is_same(result)) continue;
      return stand_in.data_ptr() == real.data_ptr() ? real : filled_from(real, stand_in);
    }
    return filled_from(new_result_like(result), result);
  }

  // Not counted as a copy: on a real card the result would have been made there.
  static Tensor filled_from(const Tensor& to, const Tensor& from) {
    resize_(to, from.sizes(), {});
    if (to.numel() && !is_hollow(to)) copy_values(to, from);
    return to;
  }
};

void run_kernel(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  auto results = Kernel(op, stack).run();
  stack->insert(stack->end(), results.begin(), results.end());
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
  m.impl("convolution", torch::CppFunction::makeFromBoxedFunction<&run_kernel>());
  m.impl("convolution_backward", torch::CppFunction::makeFromBoxedFunction<&run_kernel>());
}

TORCH_LIBRARY_IMPL(_, CUDA, m) { m.fallback(torch::CppFunction::makeFromBoxedFunction<&run_kernel>()); }

extern "C" State* install(bool is_hollow) {
  c10::SetAllocator(c10::kCUDA, &allocator);
  c10::impl::registerDeviceGuard(c10::kCUDA, &guard);
  // torch has made its own stand-in for the hooks already, so ours are built in its place.
  new (const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks())) Hooks;
  state.is_hollow = is_hollow;
  if (is_hollow) {  // it is one kernel on CUDA, and many on the CPU
    auto* library = new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::CUDA, __FILE__, __LINE__);
    library->impl("_grouped_mm", torch::CppFunction::makeFromBoxedFunction<&run_kernel>());
  }
  return &state;
}
