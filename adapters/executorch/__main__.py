"""Print the flags that compile a kernel library against the installed ExecuTorch wheel."""

from opconform.adapters.executorch.package import Package

if __name__ == "__main__":
    print(*Package.locate(None).get_compiler_flags())
