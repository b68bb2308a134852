build_features: []
custom_classes: []
et_kernel_metadata:
  aten::add.out:
  - v1/6;0,1|6;|6;0,1|6;0,1
  aten::addmm.out:
  - v1/6;0|6;0,1|6;0,1|6;0,1|6;0,1
  aten::permute_copy.out:
  - v1/6;0,1|6;0,1|6;0,1
  aten::relu.out:
  - v1/6;0,1|6;0,1|6;0,1
  dim_order_ops::_to_dim_order_copy.out:
  - v1/4;|6;|6;
include_all_non_op_selectives: false
include_all_operators: false
kernel_metadata: {}
operators:
  aten::add.out:
    debug_info:
    - perceptron.pte
    include_all_overloads: false
    is_root_operator: true
    is_used_for_training: true
  aten::addmm.out:
    debug_info:
    - perceptron.pte
    include_all_overloads: false
    is_root_operator: true
    is_used_for_training: true
  aten::permute_copy.out:
    debug_info:
    - perceptron.pte
    include_all_overloads: false
    is_root_operator: true
    is_used_for_training: true
  aten::relu.out:
    debug_info:
    - perceptron.pte
    include_all_overloads: false
    is_root_operator: true
    is_used_for_training: true
  dim_order_ops::_to_dim_order_copy.out:
    debug_info:
    - perceptron.pte
    include_all_overloads: false
    is_root_operator: true
    is_used_for_training: true
