// Lists the registry, with the file that holds the code of each kernel.

#include <dlfcn.h>

#include <cstdio>

#include <executorch/runtime/kernel/operator_registry.h>

extern "C" void write_kernels(const char* path) {
  FILE* file = fopen(path, "w");
  for (const auto& kernel : executorch::runtime::get_registered_kernels()) {
    Dl_info info = {};
    dladdr(reinterpret_cast<void*>(kernel.op_), &info);
    fprintf(file, "%s\t%s\n", kernel.name_, info.dli_fname ? info.dli_fname : "");
  }
  fclose(file);
}
