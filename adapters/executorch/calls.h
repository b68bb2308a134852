// Every call into ExecuTorch. The shim compiles all of them, and a reproducer copies those that it
// uses. Only a definition may start with an identifier in the first column. The file that includes
// this one must define `allocate`.
#include <executorch/runtime/core/exec_aten/util/tensor_util.h>
#include <executorch/runtime/kernel/kernel_runtime_context.h>
#include <executorch/runtime/kernel/operator_registry.h>
#include <executorch/runtime/platform/runtime.h>
#include <csetjmp>
#include <string>

using namespace executorch::runtime;
using executorch::aten::BFloat16, executorch::aten::Half;
using executorch::aten::ScalarType, executorch::aten::Tensor, executorch::aten::TensorImpl;
using Text = std::string;

// Helpers

std::jmp_buf abort_context;
template <class Call> Text catch_abort(Call call) {  // returns the result of `call`, or "aborted"
  return setjmp(abort_context) ? "aborted" : call();
}
Text to_json(Text json) { return json; }
Text to_json(bool value) { return value ? "true" : "false"; }
template <class T> Text to_json(T number) {
  if constexpr (std::is_integral_v<T>) return std::to_string(number);
  double value = static_cast<double>(number);
  if (std::isnan(value)) return "\"nan\"";
  bool is_quoted = std::isinf(value) || (value == 0 && std::signbit(value));
  char buffer[32];
  return Text(buffer, snprintf(buffer, sizeof buffer, is_quoted ? "\"%.1f\"" : "%.17e", value));
}
template <class T> Text to_json(ArrayRef<T> items) {
  Text json = "[";
  for (T item : items) json.append(json.size() > 1 ? "," : "").append(to_json(item));
  return json + "]";
}
template <class T> ArrayRef<T> make_array(std::initializer_list<T> items) {
  T* array = allocate<T>(items.size());
  std::copy(items.begin(), items.end(), array);
  return {array, items.size()};
}
void* make_buffer(size_t byte_count, uint64_t pattern) {  // repeats the little-endian `pattern`
  uint8_t* data = allocate<uint8_t>(byte_count ? byte_count : 1);
  for (size_t index = 0; index < byte_count; ++index) data[index] = pattern >> 8 * (index % 8);
  return data;
}
char unread_data[8];  // a non-null data pointer for a tensor whose elements are never read
Tensor make_tensor(ScalarType type, ArrayRef<int32_t> sizes, ArrayRef<int32_t> strides,
                   ArrayRef<uint8_t> dim_order, void* data = nullptr,
                   TensorShapeDynamism dynamism = TensorShapeDynamism::STATIC) {
  return Tensor(new (allocate<TensorImpl>(1)) TensorImpl(
      type, sizes.size(), const_cast<int32_t*>(sizes.data()), data,
      const_cast<uint8_t*>(dim_order.data()), const_cast<int32_t*>(strides.data()), dynamism));
}
size_t* make_padded_array(ArrayRef<size_t> items = {}) {  // the header assumes a capacity of 16
  size_t* array = allocate<size_t>(16);
  std::copy(items.begin(), items.end(), array);
  return array;
}
Text format_resize(Tensor t, Error error) {  // returns [accepted, sizes, strides, numel]
  return "[" + to_json(error == Error::Ok) + "," + to_json(t.sizes()) + "," + to_json(t.strides()) +
         "," + to_json(t.numel()) + "]";
}
template <class Action> Text run_data_action(Tensor t, Action action) {
  // Returns [accepted, the buffer that `t` then points to, bytes changed in its original buffer].
  const uint8_t* original_data = t.const_data_ptr<uint8_t>();
  bool accepted = action() == Error::Ok;
  const void* current_data = t.const_data_ptr();
  Text buffer_name = !current_data ? "nothing" : current_data == original_data ? "own" : "given";
  size_t changed_count =
      original_data ? t.nbytes() - std::count(original_data, original_data + t.nbytes(), 0) : 0;
  return "[" + to_json(accepted) + ",\"" + buffer_name + "\"," + to_json(changed_count) + "]";
}
bool run_kernel_check(KernelRuntimeContext& context, Tensor a, Tensor b, int64_t dim,
                      bool is_invalid_argument, bool has_message) {
  if (is_invalid_argument && !has_message)
    ET_KERNEL_CHECK(context, tensors_have_same_dtype(a, b) && tensor_has_dim(a, dim), InvalidArgument, false);
  if (!is_invalid_argument && !has_message)
    ET_KERNEL_CHECK(context, tensors_have_same_dtype(a, b) && tensor_has_dim(a, dim), NotSupported, false);
  if (is_invalid_argument && has_message)
    ET_KERNEL_CHECK_MSG(context, tensors_have_same_dtype(a, b) && tensor_has_dim(a, dim), InvalidArgument, false, "no");
  if (!is_invalid_argument && has_message)
    ET_KERNEL_CHECK_MSG(context, tensors_have_same_dtype(a, b) && tensor_has_dim(a, dim), NotSupported, false, "%d", 1);
  return true;
}
OpFunction make_dummy_function(intptr_t number) {  // identifies a kernel, and is never called
  return reinterpret_cast<OpFunction>(number + 1);
}
TensorMeta make_meta(ScalarType type, ArrayRef<uint8_t> dim_order) {
  return {type, {const_cast<uint8_t*>(dim_order.data()), dim_order.size()}};
}
struct Lookup { const char* name; ArrayRef<TensorMeta> key; };
template <class Find> Text run_lookups(ArrayRef<Lookup> lookups, Find find) {
  Text json;
  for (Lookup lookup : lookups) {
    auto result = find(lookup.name, Span<const TensorMeta>(lookup.key.data(), lookup.key.size()));
    if constexpr (std::is_same_v<decltype(result), bool>) json += "," + to_json(result);
    else if (result.ok()) json += "," + to_json(reinterpret_cast<intptr_t>(*result) - 1);
    else if (result.error() == Error::OperatorMissing) json += ",null";
    else return "refused";
  }
  return "[" + json.erase(0, 1) + "]";
}
bool register_batches(ArrayRef<ArrayRef<Kernel>> batches) {  // returns false on any error
  for (auto batch : batches) {
    Error error = batch.size() == 1 ? register_kernel(batch[0]) : register_kernels({batch.data(), batch.size()});
    if (error != Error::Ok) return false;
  }
  return true;
}

// Calls. Each name is a contract method, plus a suffix if the method maps to several functions.

bool has_dtype_2(Tensor t, ScalarType a) { return tensor_is_type(t, a); }
bool has_dtype_3(Tensor t, ScalarType a, ScalarType b) { return tensor_is_type(t, a, b); }
bool has_dtype_4(Tensor t, ScalarType a, ScalarType b, ScalarType c) {
  return tensor_is_type(t, a, b, c);
}
bool has_dtype_class_bool(Tensor t) { return tensor_is_bool_type(t); }
bool has_dtype_class_integral(Tensor t) { return tensor_is_integral_type(t); }
bool has_dtype_class_integral_or_bool(Tensor t) { return tensor_is_integral_type(t, true); }
bool has_dtype_class_floating(Tensor t) { return tensor_is_floating_type(t); }
bool has_dtype_class_real(Tensor t) { return tensor_is_real_type(t); }
bool has_dtype_class_realh(Tensor t) { return tensor_is_realh_type(t); }
bool has_dtype_class_realhb(Tensor t) { return tensor_is_realhb_type(t); }
bool has_dtype_class_realhbf16(Tensor t) { return tensor_is_realhbf16_type(t); }
bool has_dtype_class_realhbbf16(Tensor t) { return tensor_is_realhbbf16_type(t); }
bool has_dtype_class_complex(Tensor t) { return tensor_is_complex_type(t); }
bool has_dtype_class_bits(Tensor t) { return tensor_is_bits_type(t); }
bool can_cast(Tensor t, ScalarType dtype) { return tensor_can_cast_to(t, dtype); }

bool has_rank_exactly(Tensor t, size_t rank) { return tensor_is_rank(t, rank); }
bool has_rank_at_least(Tensor t, size_t rank) {
  return tensor_has_rank_greater_or_equal_to(t, rank);
}
bool has_rank_at_most(Tensor t, size_t rank) {
  return tensor_has_rank_smaller_or_equal_to(t, rank);
}
bool is_scalar(Tensor t) { return tensor_is_scalar(t); }
bool dim_is_valid(int64_t dim, int64_t rank) {
  return executorch::runtime::dim_is_valid(dim, rank);
}
bool has_dim(Tensor t, int64_t dim) { return tensor_has_dim(t, dim); }
bool has_non_empty_dim(Tensor t, int64_t dim) { return tensor_has_non_empty_dim(t, dim); }
bool dim_has_index(Tensor t, int64_t dim, int64_t index) {
  return tensor_dim_has_index(t, dim, index);
}
bool has_sizes(Tensor t, ArrayRef<int32_t> sizes) { return tensor_has_expected_size(t, sizes); }
bool is_contiguous(Tensor t) { return tensor_is_contiguous(t); }

bool same_size_at_dims(Tensor a, size_t dim_a, Tensor b, size_t dim_b) {
  return tensors_have_same_size_at_dims(a, dim_a, b, dim_b);
}
bool same_rank(Tensor a, Tensor b) { return tensors_have_same_rank(a, b); }
bool same_dtype_2(Tensor a, Tensor b) { return tensors_have_same_dtype(a, b); }
bool same_dtype_3(Tensor a, Tensor b, Tensor c) { return tensors_have_same_dtype(a, b, c); }
bool same_shape_2(Tensor a, Tensor b) { return tensors_have_same_shape(a, b); }
bool same_shape_3(Tensor a, Tensor b, Tensor c) { return tensors_have_same_shape(a, b, c); }
bool same_shape_and_dtype_2(Tensor a, Tensor b) { return tensors_have_same_shape_and_dtype(a, b); }
bool same_shape_and_dtype_3(Tensor a, Tensor b, Tensor c) {
  return tensors_have_same_shape_and_dtype(a, b, c);
}
bool same_strides_2(Tensor a, Tensor b) { return tensors_have_same_strides(a, b); }
bool same_strides_3(Tensor a, Tensor b, Tensor c) { return tensors_have_same_strides(a, b, c); }
bool same_dim_order_2(Tensor a, Tensor b) { return tensors_have_same_dim_order(a, b); }
bool same_dim_order_3(Tensor a, Tensor b, Tensor c) { return tensors_have_same_dim_order(a, b, c); }
bool same_dim_order_4(Tensor a, Tensor b, Tensor c, Tensor d) {
  return tensors_have_same_dim_order(a, b, c, d);
}
bool same_dim_order_5(Tensor a, Tensor b, Tensor c, Tensor d, Tensor e) {
  Tensor tensors[] = {a, b, c, d, e};
  return tensors_have_same_dim_order(tensors);
}
bool has_dim_order_valid(Tensor t) { return tensor_has_valid_dim_order(t); }
bool has_dim_order_default(Tensor t) { return tensor_is_default_dim_order(t); }
bool has_dim_order_channels_last(Tensor t) { return tensor_is_channels_last_dim_order(t); }
bool has_dim_order_default_or_channels_last(Tensor t) {
  return tensor_is_default_or_channels_last_dim_order(t);
}
Text read_dim_order(Tensor t, size_t capacity) {
  uint8_t* dim_order = allocate<uint8_t>(capacity);
  return get_dim_order(t, dim_order, capacity) == Error::Ok ? to_json(ArrayRef<uint8_t>(dim_order, capacity)) : "refused";
}
Text derive_dim_order(Tensor t) {
  size_t rank = t.strides().size();
  uint8_t* dim_order = allocate<uint8_t>(rank);
  return stride_to_dim_order(t.strides().data(), rank, dim_order) == Error::Ok ? to_json(ArrayRef<uint8_t>(dim_order, rank)) : "refused";
}
Text guard_kernel(Tensor a, Tensor b, int64_t dim, bool is_invalid_argument, bool has_message) {  // [error, continued]
  KernelRuntimeContext context;
  bool continued = run_kernel_check(context, a, b, dim, is_invalid_argument, has_message);
  Error error = context.failure_state();
  Text name = error == Error::InvalidArgument ? "InvalidArgument" : error == Error::NotSupported ? "NotSupported" : "other";
  return "[" + (error == Error::Ok ? "null" : '"' + name + '"') + "," + to_json(continued) + "]";
}

bool assert_dim_is_valid(int64_t dim, ssize_t rank) { ET_CHECK_VALID_DIM(dim, rank); return true; }
bool assert_index_is_valid(int64_t index, ssize_t size) {
  ET_CHECK_VALID_IX(index, size);
  return true;
}
bool assert_has_non_empty_dim(Tensor t, int64_t dim) {
  ET_CHECK_NON_ZERO_DIM_SIZE(dim, t);
  return true;
}
bool assert_same_dtype_2(Tensor a, Tensor b) { ET_CHECK_SAME_DTYPE2(a, b); return true; }
bool assert_same_dtype_3(Tensor a, Tensor b, Tensor c) {
  ET_CHECK_SAME_DTYPE3(a, b, c);
  return true;
}
bool assert_same_shape_2(Tensor a, Tensor b) { ET_CHECK_SAME_SHAPE2(a, b); return true; }
bool assert_same_shape_3(Tensor a, Tensor b, Tensor c) {
  ET_CHECK_SAME_SHAPE3(a, b, c);
  return true;
}
bool assert_same_shape_and_dtype_2(Tensor a, Tensor b) {
  ET_CHECK_SAME_SHAPE_AND_DTYPE2(a, b);
  return true;
}
bool assert_same_shape_and_dtype_3(Tensor a, Tensor b, Tensor c) {
  ET_CHECK_SAME_SHAPE_AND_DTYPE3(a, b, c);
  return true;
}
bool assert_same_strides_2(Tensor a, Tensor b) { ET_CHECK_SAME_STRIDES2(a, b); return true; }
bool assert_same_strides_3(Tensor a, Tensor b, Tensor c) {
  ET_CHECK_SAME_STRIDES3(a, b, c);
  return true;
}
bool assert_is_contiguous(Tensor t) { ET_CHECK_CONTIGUOUS(t); return true; }
bool assert_default_or_channels_last(Tensor t) {
  ET_CHECK_DEFAULT_OR_CHANNELSLAST_DIMORDER(t);
  return true;
}

int64_t wrap_dim(int64_t dim, ssize_t rank) { return ET_NORMALIZE_IX(dim, rank); }
ssize_t nonzero_rank(Tensor t) { return nonzero_dim(t); }
ssize_t nonempty_size(Tensor t, ssize_t dim) { return executorch::runtime::nonempty_size(t, dim); }
size_t leading_count(Tensor t, int64_t dim) { return getLeadingDims(t, dim); }
size_t trailing_count(Tensor t, int64_t dim) { return getTrailingDims(t, dim); }
ArrayRef<size_t> trailing_counts(Tensor t) {
  size_t* memo = make_padded_array();
  memoizeTrailingDims(t, memo);
  return {memo, t.sizes().size()};
}
size_t coordinate_to_index(Tensor t, ArrayRef<size_t> coordinate) {
  return coordinateToIndex(t, make_padded_array(coordinate));
}
size_t coordinate_to_index_memoised(Tensor t, ArrayRef<size_t> coordinate) {
  size_t* memo = make_padded_array();
  memoizeTrailingDims(t, memo);
  return coordinateToIndexWithTrailingDimsMemo(t, make_padded_array(coordinate), memo);
}
ArrayRef<size_t> index_to_coordinate(Tensor t, size_t index) {
  size_t* coordinate = make_padded_array();
  indexToCoordinate(t, index, coordinate);
  return {coordinate, t.sizes().size()};
}
size_t strided_index(Tensor t, ArrayRef<int32_t> coordinate) {
  return calculate_linear_index(coordinate.data(), t.strides().data(), coordinate.size());
}

template <class T> Text extract_scalar(Tensor t) {
  T* value = allocate<T>(1);
  return extract_scalar_tensor(t, value) ? to_json(*value) : "refused";
}
template <class T> T assert_extract_scalar(Tensor t) {
  T& value = *allocate<T>(1);
  ET_EXTRACT_SCALAR_TENSOR(t, value);
  return value;
}
Text resize_2(Tensor t, ArrayRef<int32_t> sizes) {
  return format_resize(t, resize_tensor(t, sizes));
}
Text resize_3(Tensor t, ArrayRef<int32_t> first_sizes, ArrayRef<int32_t> second_sizes) {
  (void)internal::resize_tensor_impl(t.unsafeGetTensorImpl(), first_sizes);
  return format_resize(t, internal::resize_tensor_impl(t.unsafeGetTensorImpl(), second_sizes));
}
Text resize_wide(Tensor t, ArrayRef<int64_t> sizes) {
  return format_resize(t, resize_tensor(t, sizes));
}
Text resize_unsigned(Tensor t, ArrayRef<size_t> sizes) {
  return format_resize(t, resize_tensor(t, sizes));
}
Text assert_resize(Tensor t, ArrayRef<int32_t> sizes) {
  resize(t, sizes);
  return format_resize(t, Error::Ok);
}
Text share_data(Tensor t, Tensor source) {
  return run_data_action(t, [&] { return internal::share_tensor_data(t, source); });
}
Text copy_data(Tensor t, Tensor source) {
  return run_data_action(t, [&] { return internal::copy_tensor_data(t, source); });
}
Text set_data(Tensor t, size_t byte_count) {
  return run_data_action(t, [&] {
    return internal::set_tensor_data(t, make_buffer(byte_count, 0x0101010101010101), byte_count);
  });
}
Text reset_data(Tensor t) {
  return run_data_action(t, [&] {
    internal::reset_data_ptr(t);
    return Error::Ok;
  });
}

Text find_kernels(ArrayRef<ArrayRef<Kernel>> batches, ArrayRef<Lookup> lookups) {
  if (!register_batches(batches)) return "refused";
  return run_lookups(lookups, [](auto name, auto key) { return get_op_function_from_registry(name, key); });
}
Text has_kernels(ArrayRef<ArrayRef<Kernel>> batches, ArrayRef<Lookup> lookups) {
  if (!register_batches(batches)) return "refused";
  return run_lookups(lookups, [](auto name, auto key) { return registry_has_op_function(name, key); });
}
Text find_kernels_in_list(ArrayRef<Kernel> kernels, ArrayRef<Lookup> lookups) {
  Span<const Kernel> kernel_list(kernels.data(), kernels.size());
  return run_lookups(lookups, [&](auto name, auto key) { return get_op_function_from_registry(name, key, kernel_list); });
}
Text fill_kernel_table(size_t total_count, size_t batch_size) {
  // Registers kernels until there are `total_count`, and returns how many cannot then be found.
  size_t count = total_count - std::min(total_count, get_registered_kernels().size());
  Kernel* kernels = new Kernel[count];
  for (size_t index = 0; index < count; ++index)
    kernels[index] = Kernel(strdup(("ns::f" + to_json(index)).c_str()), make_dummy_function(index));
  for (size_t start = 0; start < count; start += batch_size)
    if (register_kernels({kernels + start, std::min(batch_size, count - start)}) != Error::Ok) return "refused";
  size_t missing_count = 0;
  for (size_t index = 0; index < count; ++index) {
    auto result = get_op_function_from_registry(kernels[index].name_);
    if (!result.ok() || *result != make_dummy_function(index)) ++missing_count;
  }
  return to_json(missing_count);
}
