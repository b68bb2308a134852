// A C interface to the registries. A request is null-terminated tokens, and a response is JSON.
#include <cstdlib>

#include "registry.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

namespace {
std::string response;

struct Reader {
  const char* cursor;

  std::string read_string() {
    std::string token(cursor);
    cursor += token.size() + 1;
    return token;
  }
  int read_int() { return std::atoi(read_string().c_str()); }
};

// Reads a list of opsets into `registry`, and returns a digit for each: 1 if it was accepted.
std::string register_opsets(Reader& reader, Registry& registry, int index) {
  std::string accepted;
  for (int count = reader.read_int(); count > 0; --count) {
    std::string domain = reader.read_string();
    int baseline = reader.read_int(), top = reader.read_int();
    Versions versions(reader.read_int());
    for (auto& [name, since] : versions) name = reader.read_string(), since = reader.read_int();
    accepted += register_opset(registry, index, domain, baseline, top, versions) ? '1' : '0';
  }
  return accepted;
}

const char* look_up(Reader& reader, const onnx::ISchemaRegistry& registry, std::string accepted) {
  std::string domain = reader.read_string(), name = reader.read_string();
  const onnx::OpSchema* schema = registry.GetSchema(name, reader.read_int(), domain);
  return (response = "[\"" + accepted + "\"," + format_schema(schema) + "]").c_str();
}
}  // namespace

EXPORT void initialize_shim() { create_default_logger(); }

EXPORT const char* find_in_registry(const char* request) {
  Reader reader{request};
  Registry registry;
  return look_up(reader, registry, register_opsets(reader, registry, 0));
}

EXPORT const char* find_layered(const char* request) {
  Reader reader{request};
  Manager manager;
  std::string accepted;
  for (int index = 0, count = reader.read_int(); index < count; ++index) {
    auto registry = std::make_shared<Registry>();
    manager.RegisterRegistry(registry);
    accepted += register_opsets(reader, *registry, index);
  }
  return look_up(reader, manager, accepted);
}

// Each element of the two lists below is followed by a comma, which the final null completes.
EXPORT const char* list_schemas() {
  response = "[";
  for (const auto& schema : onnx::OpSchemaRegistry::get_all_schemas_with_history()) {
    response += "[\"" + schema.domain() + "\",\"" + schema.Name() + "\",";
    response += std::to_string(schema.SinceVersion()) + (schema.Deprecated() ? ",true]," : ",false],");
  }
  return (response += "null]").c_str();
}

EXPORT const char* newest_opsets() {
  response = "[";
  for (const auto& [domain, opset] : Manager().GetLatestOpsetVersions(false)) {
    response += "[\"" + domain + "\"," + std::to_string(opset) + "],";
  }
  return (response += "null]").c_str();
}
