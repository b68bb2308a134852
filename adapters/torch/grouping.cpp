// Exposes PyTorch's C++-only functions that group tensors by type. A tensor is passed as its TensorImpl.
#include <torch/csrc/utils/tensor_flatten.h>

static at::Tensor borrow_tensor(c10::TensorImpl* impl) {
  return at::Tensor(c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>::reclaim_copy(impl));
}

extern "C" size_t type_id(c10::TensorImpl* impl) { return torch::utils::type_id(borrow_tensor(impl)); }

// Returns the groups as JSON lists of indices into `impls`, or null on an exception.
extern "C" const char* take_tensors(c10::TensorImpl** impls, int count, size_t limit, bool fine_grained) {
  static std::string json;
  std::vector<at::Tensor> tensors;
  for (int index = 0; index < count; ++index) tensors.push_back(borrow_tensor(impls[index]));
  std::vector<std::string> groups;
  try {
    for (auto& group : torch::utils::take_tensors(tensors, limit, fine_grained)) {
      std::vector<ptrdiff_t> indices;
      for (auto& tensor : group.tensors)
        indices.push_back(std::find(impls, impls + count, tensor.unsafeGetTensorImpl()) - impls);
      groups.push_back("[" + c10::Join(",", indices) + "]");
    }
  } catch (const std::exception&) {
    return nullptr;
  }
  json = "[" + c10::Join(",", groups) + "]";
  return json.c_str();
}
