// A C++ extension that registers faulty and correct operators in the `native` namespace.
// Some corrupt memory or crash the process. truth.json (model-labelled) says which.

#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

#include <cmath>

namespace {

using at::Tensor;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

Tensor box_area(const Tensor& boxes) {
  TORCH_CHECK(boxes.dim() == 2 && boxes.size(1) == 4, "boxes should have shape [N, 4]");
  const float* src = boxes.const_data_ptr<float>();
  Tensor out = at::empty({boxes.size(0)}, boxes.options());
  float* dst = out.data_ptr<float>();
  for (int64_t i = 0; i < boxes.size(0); ++i) {
    const float* box = src + i * boxes.stride(0);
    dst[i] = (box[2] - box[0]) * (box[3] - box[1]);
  }
  return out;
}

Tensor decimate(const Tensor& wave, int64_t factor) {
  TORCH_CHECK(wave.dim() == 1, "expected a mono waveform");
  TORCH_CHECK_VALUE(factor >= 0 && factor <= 4096, "unsupported factor ", factor);
  const float* src = wave.const_data_ptr<float>();
  const int64_t length = wave.size(0) / factor;
  Tensor out = at::empty({length}, wave.options());
  for (int64_t i = 0; i < length; ++i) {
    out.data_ptr<float>()[i] = src[i * factor * wave.stride(0)];
  }
  return out;
}

Tensor row_pointers(const Tensor& counts) {
  TORCH_CHECK(counts.dim() == 1 && counts.numel() > 0, "counts must be a non-empty vector");
  TORCH_CHECK_TYPE(counts.scalar_type() == at::kInt, "counts must be int32");
  const Tensor contiguous = counts.contiguous();
  const int32_t* src = contiguous.const_data_ptr<int32_t>();
  Tensor out = at::empty({counts.size(0)}, counts.options().dtype(at::kLong));
  int64_t* dst = out.data_ptr<int64_t>();
  dst[0] = 0;
  for (int64_t i = 0; i < counts.size(0); ++i) dst[i + 1] = dst[i] + src[i];
  return out;
}

Tensor peak_normalize(const Tensor& wave) {
  const Tensor contiguous = wave.contiguous();
  float* data = contiguous.data_ptr<float>();
  float peak = 1e-6f;
  for (int64_t i = 0; i < wave.numel(); ++i) peak = std::fmax(peak, std::fabs(data[i]));
  Tensor out = at::empty(wave.sizes(), wave.options());
  float* dst = out.data_ptr<float>();
  for (int64_t i = 0; i < wave.numel(); ++i) dst[i] = data[i] /= peak;
  return out;
}

Tensor row_norm(const Tensor& x, bool keepdim) {
  TORCH_CHECK(x.dim() == 2, "x must be a matrix");
  const Tensor contiguous = x.contiguous();
  const float* src = contiguous.const_data_ptr<float>();
  const int64_t rows = x.size(0), width = x.size(1);
  Tensor out = keepdim ? at::empty({rows, 1}, x.options()) : at::empty({rows}, x.options());
  for (int64_t i = 0; i < rows; ++i) {
    double total = 0;
    for (int64_t j = i * width; j < (i + 1) * width; ++j) total += double(src[j]) * src[j];
    out.data_ptr<float>()[i] = std::sqrt(total);
  }
  return out;
}

Tensor row_norm_meta(const Tensor& x, bool) {
  return at::empty_symint({x.sym_size(0)}, x.options());
}

Tensor allocate_like(const Tensor& x) {
  return at::empty_symint(x.sym_sizes(), x.options());
}

// Applies `f` in double precision to a float or double tensor.
Tensor map_elements(const Tensor& x, c10::function_ref<double(double)> f) {
  const bool is_double = x.scalar_type() == at::kDouble;
  TORCH_CHECK_NOT_IMPLEMENTED(is_double || x.scalar_type() == at::kFloat, "float or double only");
  const Tensor contiguous = x.contiguous();
  Tensor out = allocate_like(x);
  for (int64_t i = 0; i < x.numel(); ++i) {
    if (is_double) {
      out.data_ptr<double>()[i] = f(contiguous.const_data_ptr<double>()[i]);
    } else {
      out.data_ptr<float>()[i] = f(contiguous.const_data_ptr<float>()[i]);
    }
  }
  return out;
}

Tensor snake(const Tensor& x) {
  return map_elements(x, [](double v) { return v + std::sin(v) * std::sin(v); });
}

Tensor softsign(const Tensor& x) {
  return map_elements(x, [](double v) { return v / (1 + std::fabs(v)); });
}

// The derivative of both activations; one instantiation keeps the build short.
struct Activation : torch::autograd::Function<Activation> {
  static Tensor forward(AutogradContext* ctx, const Tensor& x, bool periodic) {
    ctx->save_for_backward({x});
    ctx->saved_data["periodic"] = periodic;
    at::AutoDispatchBelowADInplaceOrView dispatch_guard;
    torch::jit::Stack stack{x};
    const char* name = periodic ? "native::snake" : "native::softsign";
    c10::Dispatcher::singleton().findSchemaOrThrow(name, "").callBoxed(stack);
    return stack[0].toTensor();
  }

  static variable_list backward(AutogradContext* ctx, variable_list grads) {
    const Tensor x = ctx->get_saved_variables()[0];
    if (ctx->saved_data["periodic"].toBool()) {
      return {grads[0].mul(x.sin().mul(x.cos()).add(1)), Tensor()};
    }
    return {grads[0].div(x.abs().add(1).square()), Tensor()};
  }
};

Tensor snake_autograd(const Tensor& x) {
  return Activation::apply(x, true);
}

Tensor softsign_autograd(const Tensor& x) {
  return Activation::apply(x, false);
}

Tensor in_degree(const Tensor& edge_index, int64_t num_nodes) {
  TORCH_CHECK(edge_index.dim() == 2 && edge_index.size(0) == 2, "edge_index must be [2, E]");
  TORCH_CHECK_VALUE(num_nodes >= 0 && num_nodes <= (1 << 20), "bad num_nodes");
  const int64_t* edges = edge_index.const_data_ptr<int64_t>();
  Tensor out = at::zeros({num_nodes}, edge_index.options());
  for (int64_t e = 0; e < edge_index.size(1); ++e) {
    const int64_t node = edges[edge_index.stride(0) + e * edge_index.stride(1)];
    TORCH_CHECK_INDEX(node >= 0 && node < num_nodes, "node ", node, " is out of range");
    ++out.data_ptr<int64_t>()[node];
  }
  return out;
}

void clip_(const Tensor& x, double limit) {
  TORCH_CHECK(x.is_contiguous(), "x must be contiguous");
  TORCH_CHECK_VALUE(limit >= 0, "limit must not be negative");
  float* data = x.data_ptr<float>();
  for (int64_t i = 0; i < x.numel(); ++i) {
    if (std::fabs(data[i]) > limit) data[i] = std::copysign(limit, data[i]);
  }
}

}  // namespace

TORCH_LIBRARY(native, m) {
  m.def("box_area(Tensor boxes) -> Tensor");
  m.def("clip_(Tensor(a!) x, float limit) -> ()");
  m.def("decimate(Tensor wave, int factor) -> Tensor");
  m.def("in_degree(Tensor edge_index, int num_nodes) -> Tensor");
  m.def("peak_normalize(Tensor wave) -> Tensor");
  m.def("row_norm(Tensor x, bool keepdim=False) -> Tensor");
  m.def("row_pointers(Tensor counts) -> Tensor");
  m.def("snake(Tensor x) -> Tensor");
  m.def("softsign(Tensor x) -> Tensor");
}

TORCH_LIBRARY_IMPL(native, CPU, m) {
  m.impl("box_area", &box_area);
  m.impl("clip_", &clip_);
  m.impl("decimate", &decimate);
  m.impl("in_degree", &in_degree);
  m.impl("peak_normalize", &peak_normalize);
  m.impl("row_norm", &row_norm);
  m.impl("row_pointers", &row_pointers);
  m.impl("snake", &snake);
  m.impl("softsign", &softsign);
}

TORCH_LIBRARY_IMPL(native, Meta, m) {
  m.impl("peak_normalize", &allocate_like);
  m.impl("row_norm", &row_norm_meta);
  m.impl("snake", &allocate_like);
  m.impl("softsign", &allocate_like);
}

TORCH_LIBRARY_IMPL(native, Autograd, m) {
  m.impl("snake", &snake_autograd);
  m.impl("softsign", &softsign_autograd);
}
