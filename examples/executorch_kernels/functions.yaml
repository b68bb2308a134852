# The kernels of kernels.cpp. Only an operator that ATen lacks needs an entry, for its schema.
- func: example::divide.out(Tensor self, int divisor, *, Tensor(a!) out) -> Tensor(a!)
  kernels:
    - arg_meta: null
      kernel_name: example::divide_out
