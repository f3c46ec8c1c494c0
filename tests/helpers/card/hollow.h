// What a hollow card does in place of computing: it finds the results' shapes, and the time that a kernel would take.
#pragma once
#include <ATen/core/dispatch/Dispatcher.h>

#include <sstream>

#include "state.h"

// Whether its values are never computed.
inline bool is_hollow(const Tensor& tensor) {
  if (!state.is_hollow || !tensor.defined()) return false;
  int64_t least = tensor.is_floating_point() ? 2048 : tensor.scalar_type() == at::kByte ? 1 << 16 : 1 << 19;
  return tensor.numel() >= least;
}

// An operator's argument or result with each tensor changed, and any device replaced.
template <typename Change>
c10::IValue map_tensors(const c10::IValue& value, Change&& change, c10::Device device) {
  auto changed = [&](const Tensor& tensor) { return tensor.defined() ? change(tensor) : tensor; };
  if (value.isTensor()) return changed(value.toTensor());
  if (value.isTensorList()) {
    auto tensors = value.toTensorVector();
    for (auto& tensor : tensors) tensor = changed(tensor);
    return tensors;
  }
  if (value.isOptionalTensorList()) {
    c10::List<std::optional<Tensor>> list;
    for (const c10::IValue& item : value.toListRef()) {
      list.push_back(item.isTensor() ? std::optional(changed(item.toTensor())) : std::nullopt);
    }
    return list;
  }
  return value.isDevice() ? c10::IValue(device) : value;
}

// The results as meta tensors. They are kept, since many meta kernels are in Python.
inline std::vector<c10::IValue> shapes_of(const c10::OperatorHandle& op, const std::vector<c10::IValue>& arguments) {
  static auto& known = *new std::map<std::string, std::vector<c10::IValue>>;  // it outlives Python
  std::ostringstream key;
  key << op.operator_name();
  auto add_to_key = [&](const Tensor& tensor) {
    key << tensor.sizes() << tensor.strides() << tensor.scalar_type();
    return tensor;
  };
  for (auto& value : arguments) {
    map_tensors(value, add_to_key, CARD);
    if (value.isInt() || value.isIntList() || value.isBool() || value.isBoolList() || value.isNone()) key << value << ',';
  }
  {
    Lock lock(guard_of_state);
    if (auto found = known.find(key.str()); found != known.end()) return found->second;
  }
  auto on_meta = [](const Tensor& tensor) {
    if (!tensor.is_cuda()) return tensor;
    return at::empty_strided(tensor.sizes(), tensor.strides(), tensor.options().device(c10::kMeta));
  };
  torch::jit::Stack stack;
  for (auto& value : arguments) stack.push_back(map_tensors(value, on_meta, c10::kMeta));
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::Meta), &stack);
  Lock lock(guard_of_state);
  return known[key.str()] = stack;
}

// A broadcast tensor is read only once.
inline double bytes_of(const Tensor& tensor) { return std::min<double>(tensor.nbytes(), tensor.storage().nbytes()); }

// A kernel takes as long as its arithmetic or its bytes.
inline double seconds_of(std::string_view name, const std::vector<Access>& accesses) {
  if (!state.is_hollow) return 0;
  double bytes = 0, written = 0, arithmetic = 0;
  for (auto& [tensor, writes] : accesses) {
    bytes += bytes_of(tensor);
    written += writes ? bytes_of(tensor) : 0;
  }
  if (name == "index_select" || name == "index" || name == "gather") bytes = 2 * written;
  bool has_bias = name == "addmm" || name == "baddbmm" || name == "addmm_";
  if (has_bias || name == "mm" || name == "bmm" || name == "_grouped_mm") {
    const Tensor &left = accesses[has_bias].tensor, &right = accesses[has_bias + 1].tensor;
    double rate = left.scalar_type() == at::kFloat ? state.float_flops : state.half_flops;
    arithmetic = 2.0 * left.numel() * right.size(-1) / rate;
  } else if (name.rfind("_scaled_dot_product_flash_attention", 0) == 0) {
    const Tensor& query = accesses[0].tensor;
    bool is_backward = name.find("backward") != name.npos;
    // Causal, so half of the square.
    arithmetic = 2.0 * query.numel() * query.size(-2) * (is_backward ? 2.5 : 1) / state.attention_flops;
  }
  return std::max({state.shortest_kernel, arithmetic, bytes / state.memory_rate});
}
