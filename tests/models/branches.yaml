build_features: []
custom_classes: []
et_kernel_metadata:
  aten::add.out:
  - v1/4;0|4;0|4;0|4;0
  aten::cat.out:
  - v1/6;0,1|6;0,1|6;0,1
  aten::cos.out:
  - v1/6;0,1|6;0,1|6;0,1
  aten::gt.Scalar_out:
  - v1/6;|11;|11;
  aten::index.Tensor_out:
  - v1/6;0,1|4;0|6;0,1|6;0,1
  aten::sin.out:
  - v1/6;0,1|6;0,1|6;0,1
  aten::sum.IntList_out:
  - v1/6;0,1|6;|6;
  aten::sym_size.int:
  - v1/6;0,1
  aten::view_copy.out:
  - v1/6;0,1|6;0|6;0
  executorch_prim::mul.Scalar:
  - v1
include_all_non_op_selectives: false
include_all_operators: false
kernel_metadata: {}
operators:
  aten::add.out:
    debug_info:
    - branches.pte
    include_all_overloads: false
    is_root_operator: true
    is_used_for_training: true
  aten::cat.out:
    debug_info:
    - branches.pte
    include_all_overloads: false
    is_root_operator: true
    is_used_for_training: true
  aten::cos.out:
    debug_info:
    - branches.pte
    include_all_overloads: false
    is_root_operator: true
    is_used_for_training: true
  aten::gt.Scalar_out:
    debug_info:
    - branches.pte
    include_all_overloads: false
    is_root_operator: true
    is_used_for_training: true
  aten::index.Tensor_out:
    debug_info:
    - branches.pte
    include_all_overloads: false
    is_root_operator: true
    is_used_for_training: true
  aten::sin.out:
    debug_info:
    - branches.pte
    include_all_overloads: false
    is_root_operator: true
    is_used_for_training: true
  aten::sum.IntList_out:
    debug_info:
    - branches.pte
    include_all_overloads: false
    is_root_operator: true
    is_used_for_training: true
  aten::sym_size.int:
    debug_info:
    - branches.pte
    include_all_overloads: false
    is_root_operator: true
    is_used_for_training: true
  aten::view_copy.out:
    debug_info:
    - branches.pte
    include_all_overloads: false
    is_root_operator: true
    is_used_for_training: true
  executorch_prim::mul.Scalar:
    debug_info:
    - branches.pte
    include_all_overloads: false
    is_root_operator: true
    is_used_for_training: true
