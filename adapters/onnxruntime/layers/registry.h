// The registry's source files, compiled from the tree on the include path, and what they link to.
#include <cstdio>
#include <memory>
#include <numeric>
#include <string>
#include <vector>

#include "core/common/logging/capture.cc"
#include "core/common/logging/logging.cc"
#include "core/common/status.cc"
#include "core/graph/schema_registry.cc"

// The tree's stack traces and telemetry would need most of the runtime, and change no result.
namespace onnxruntime {
std::vector<std::string> GetStackTrace() { return {}; }
void LogRuntimeError(uint32_t, const common::Status&, const char*, const char*, uint32_t) {}
}  // namespace onnxruntime

using Manager = onnxruntime::SchemaRegistryManager;
using Registry = onnxruntime::OnnxRuntimeOpSchemaRegistry;
using Versions = std::vector<std::pair<std::string, int>>;

// The registry throws if it logs without a default logger.
void create_default_logger() {
  using namespace onnxruntime::logging;
  struct NullSink : ISink {
    void SendImpl(const Timestamp&, const std::string&, const Capture&) override {}
  };
  static const std::string id = "default";
  new LoggingManager(std::make_unique<NullSink>(), Severity::kWARNING, false,
                     LoggingManager::Default, &id);
}

// Returns whether `registry` accepts the opset. Each schema records `index` as its line number.
bool register_opset(Registry& registry, int index, const std::string& domain, int baseline, int top,
                    const Versions& versions) {
  std::vector<onnx::OpSchema> schemas(versions.size());
  for (size_t i = 0; i < versions.size(); ++i) {
    schemas[i].SetName(versions[i].first).SinceVersion(versions[i].second).SetDomain(domain);
    schemas[i].SetLocation("registry", index).Output(0, "y", "", "tensor(int32)");
  }
  return registry.RegisterOpSet(schemas, domain, baseline, top).IsOK();
}

// Returns JSON: the schema's registry index (null if it is built in) and since-version, or null.
std::string format_schema(const onnx::OpSchema* schema) {
  if (!schema) return "null";
  std::string index = schema->file() == "registry" ? std::to_string(schema->line()) : "null";
  return "[" + index + "," + std::to_string(schema->SinceVersion()) + "]";
}
