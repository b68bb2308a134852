// A custom-op library for ONNX Runtime. Each operator multiplies a float tensor by its attribute
// `factor`, and all but `Correct` have an injected fault. The wheel has no headers, so this file
// declares the part of the C API that it uses.
#include <cstddef>
#include <cstdint>
#include <initializer_list>

namespace {

enum Fault { CORRECT, SKIPS_LAST, READS_PAST, WRITES_PAST, TRAPS_ON_EMPTY, FOLDS };
enum ApiIndex {
  CREATE_DOMAIN = 26, DOMAIN_ADD = 27, ADD_DOMAIN = 28, GET_DATA = 51, GET_RANK = 61,
  GET_SIZES = 62, GET_ELEMENT_COUNT = 64, GET_SHAPE = 65, GET_FLOAT_ATTRIBUTE = 85, GET_INPUT = 90,
  GET_OUTPUT = 91, RELEASE_STATUS = 93, RELEASE_SHAPE = 99, GET_CONSTANT_INPUT = 249,
};
constexpr uint32_t API_VERSION = 15;
const char* const NAMES[] = {
  "Correct", "SkipsLast", "ReadsPast", "WritesPast", "TrapsOnEmpty", "Folds",
};

void* const* api;

template <typename... Arguments>
void* call_api(ApiIndex index, Arguments... arguments) {
  return reinterpret_cast<void* (*)(Arguments...)>(api[index])(arguments...);
}

struct CustomOp {
  uint32_t version;
  void* functions[32];
  Fault fault;
};

struct Kernel {
  Fault fault;
  float factor = 2;
  int has_constant_input = 0;
};

void* create_kernel(const CustomOp* op, const void*, const void* info) {
  auto* kernel = new Kernel{op->fault};
  void* constant;
  call_api(RELEASE_STATUS, call_api(GET_FLOAT_ATTRIBUTE, info, "factor", &kernel->factor));
  call_api(GET_CONSTANT_INPUT, info, size_t{0}, &kernel->has_constant_input, &constant);
  return kernel;
}

void compute(Kernel* kernel, void* context) {
  void *input, *output, *shape;
  float *source, *destination;
  size_t rank, count;
  call_api(GET_INPUT, context, size_t{0}, &input);
  call_api(GET_SHAPE, input, &shape);
  call_api(GET_RANK, shape, &rank);
  call_api(GET_ELEMENT_COUNT, shape, &count);
  int64_t sizes[64];
  call_api(GET_SIZES, shape, sizes, rank);
  call_api(RELEASE_SHAPE, shape);
  call_api(GET_OUTPUT, context, size_t{0}, sizes, rank, &output);
  call_api(GET_DATA, input, &source);
  call_api(GET_DATA, output, &destination);
  const Fault fault = kernel->fault;
  if (fault == TRAPS_ON_EMPTY && !count) __builtin_trap();
  const float factor = fault == FOLDS && kernel->has_constant_input ? 1 : kernel->factor;
  for (size_t index = 0; index + (fault == SKIPS_LAST) < count; ++index) {
    destination[index] = factor * source[index + (fault == READS_PAST)];
  }
  if (fault == WRITES_PAST && count && count < 6) destination[count] = 1;
}

void destroy_kernel(Kernel* kernel) { delete kernel; }
const char* get_name(const CustomOp* op) { return NAMES[op->fault]; }
size_t get_zero() { return 0; }
size_t get_one() { return 1; }  // also the element type of float

}  // namespace

extern "C" void* RegisterCustomOps(void* options, void* const* api_base) {
  api = reinterpret_cast<void* const* (*)(uint32_t)>(api_base[0])(API_VERSION);
  static CustomOp ops[FOLDS + 1];
  void* domain;
  call_api(CREATE_DOMAIN, "test", &domain);
  for (int fault = CORRECT; fault <= FOLDS; ++fault) {
    CustomOp& op = ops[fault] = {API_VERSION, {}, Fault(fault)};
    // One required float input and output on the CPU.
    for (int index : {2, 9, 10, 11}) op.functions[index] = reinterpret_cast<void*>(get_zero);
    for (int index : {3, 4, 5, 6}) op.functions[index] = reinterpret_cast<void*>(get_one);
    op.functions[0] = reinterpret_cast<void*>(create_kernel);
    op.functions[1] = reinterpret_cast<void*>(get_name);
    op.functions[7] = reinterpret_cast<void*>(compute);
    op.functions[8] = reinterpret_cast<void*>(destroy_kernel);
    call_api(DOMAIN_ADD, domain, &op);
  }
  return call_api(ADD_DOMAIN, options, domain);
}
