build_features: []
custom_classes: []
et_kernel_metadata:
  dim_order_ops::_to_dim_order_copy.out:
  - v1/4;|6;|6;
include_all_non_op_selectives: false
include_all_operators: false
kernel_metadata: {}
operators:
  dim_order_ops::_to_dim_order_copy.out:
    debug_info:
    - delegated.pte
    include_all_overloads: false
    is_root_operator: true
    is_used_for_training: true
