// Exposes PyTorch's op_allowlist.h in one build configuration. A reproducer copies the calls it uses.
#include <cassert>
#include <limits>  // op_allowlist.h uses this without including it
#include <stdexcept>
#include <string>
#include <string_view>
#include <c10/core/DispatchKey.h>
#include <c10/macros/Macros.h>
#ifdef ENABLE_RECORD_KERNEL_FUNCTION_DTYPE
#include <ATen/record_function.h>
#endif

// The header stringifies each allowlist macro at compile time. To test many lists with one build,
// the macros expand to variables instead, so the header's functions cannot be constexpr.
#ifdef LISTS_AT_RUN_TIME
static const char *operators, *classes, *features;
extern "C" void set_lists(const char* operator_list, const char* class_list, const char* feature_list) {
  operators = operator_list;
  classes = class_list;
  features = feature_list;
}
#undef C10_STRINGIZE
#define C10_STRINGIZE(variable) variable
#define constexpr static inline
#endif
#include <ATen/core/op_registration/op_allowlist.h>
#undef constexpr

// Calls

// PyTorch's definition of this function also throws, but its library does not export it.
void c10::impl::build_feature_required_feature_not_available(const char* name) { throw std::runtime_error(name); }

extern "C" bool contains(const char* list, const char* item) { return c10::impl::allowlist_contains(list, item); }
extern "C" bool contains_schema(const char* list, const char* schema) {
  return c10::impl::op_allowlist_contains_name_in_schema(list, schema);
}
extern "C" bool keeps_operator(const char* name) { return c10::impl::op_allowlist_check(name); }
extern "C" bool keeps_schema(const char* schema) { return c10::impl::schema_allowlist_check(schema); }
extern "C" bool keeps_class(const char* name) { return c10::impl::custom_class_allowlist_check(name); }
extern "C" bool has_feature(const char* name) { return BUILD_FEATURE_AVAILABLE(name); }
extern "C" const char* require_feature(const char* name) {  // returns the trace, or null on an exception
  static std::string trace;
  trace.clear();
#ifdef ENABLE_RECORD_KERNEL_FUNCTION_DTYPE
  static auto handle = at::addThreadLocalCallback(
      at::RecordFunctionCallback([](const at::RecordFunction& record) -> std::unique_ptr<at::ObserverContext> {
        trace.append(record.name()).append(";");
        return nullptr;
      }).scopes({at::RecordScope::BUILD_FEATURE}));
#endif
  try {
    BUILD_FEATURE_REQUIRED(name);
  } catch (const std::exception&) {
    return nullptr;
  }
  return trace.c_str();
}
