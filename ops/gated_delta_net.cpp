// A recurrent layer's step: a causal convolution with SiLU, then the gated delta rule, on paged states.
// Requests lie side by side as in paged attention. One of length 0, or in block 0, is padding and touches no
// state.
#include <cmath>
#include <numeric>

#include "norm.h"

namespace ascend {
namespace {

struct Request {
  int64_t row, first, count;
  int64_t resumed;   // the step of its last batch that it goes on from, or -1 for a new request
  bool keeps_steps;  // drafts may be rejected, so the state after each token gets a block of its own
};

struct Layer {
  Tensor out, x, b, a;                        // [token, head, V], [token, channel], and [token, head] twice
  Tensor taps, tap_bias, log_decay, dt_bias;  // [channel, tap], [channel], and [head] twice
  Tensor history, states;                     // [block, position, channel] and [block, head, V, K]
  Tensor table, lengths, starts, accepted, keeps_steps;
  float beta_scale;

  int64_t heads() const { return states.sizes[1]; }
  int64_t depth() const { return states.sizes[3]; }
  int64_t key_heads() const { return (x.width() - heads() * out.width()) / (2 * depth()); }

  void check() const {
    require_float_rows(out, x, b, a, taps, log_decay, dt_bias, states);
    require(states.rank() == 4 && x.rank() == 2 && taps.rank() == 2 && history.rank() == 3 &&
                history.dtype <= DType::kHalf && depth() > 0,
            "gated_delta_net: wrong rank");
    const int64_t tokens = x.sizes[0];
    require(out.sizes == std::vector{tokens, heads(), states.sizes[2]} &&
                b.sizes == std::vector{tokens, heads()} && a.sizes == b.sizes &&
                log_decay.sizes == std::vector{heads()} && dt_bias.sizes == log_decay.sizes &&
                key_heads() > 0 && heads() % key_heads() == 0 &&
                x.width() == 2 * key_heads() * depth() + heads() * out.width(),
            "gated_delta_net: the heads do not fit");
    require(table.holds_integers(2) && lengths.holds_integers(1) && starts.holds_integers(1) &&
                accepted.holds_integers(1) && keeps_steps.holds_integers(1) &&
                std::min({table.sizes[0], starts.sizes[0] - 1, accepted.sizes[0], keeps_steps.sizes[0]}) >=
                    lengths.sizes[0] &&
                table.width() > 0,
            "gated_delta_net: expected metadata for each request");
    require(taps.sizes[0] == x.width() && taps.width() > 1 && history.width() == x.width() &&
                history.sizes[0] == states.sizes[0] && history.sizes[1] >= taps.width() - 2 + table.width() &&
                (!tap_bias || (tap_bias.holds_float_rows() && tap_bias.sizes == std::vector{x.width()})),
            "gated_delta_net: the convolution does not fit");
  }

  std::vector<Request> read_requests() const {
    std::vector<Request> requests;
    for (int64_t row = 0; row < lengths.sizes[0]; ++row) {
      const int64_t first = starts.integer(row), count = starts.integer(row + 1) - first;
      require_index(first, 0, x.sizes[0] + 1, "query offset");
      require_index(first + count, first, x.sizes[0] + 1, "query offset");
      if (count == 0 || lengths.integer(row) == 0 || table.integer(row, 0) == 0) continue;
      const bool keeps = keeps_steps.integer(row);
      const int64_t resumed = lengths.integer(row) > count ? accepted.integer(row) - 1 : -1;
      require_index(resumed, -1, table.width(), "accepted draft");
      if (keeps) require_index(count - 1, 0, table.width(), "draft");
      for (int64_t step = 0; step < std::max(keeps ? count : 1, resumed + 1); ++step)
        require_index(table.integer(row, step), 0, states.sizes[0], "block id");
      requests.push_back({row, first, count, resumed, keeps});
    }
    return requests;
  }

  void convolve(const Request& request, Range channels, float* mixed) const {
    static thread_local Scratch scratch;
    const int64_t past = taps.width() - 1, block = table.integer(request.row, 0),
                  total = past + request.count;
    float *inputs = scratch.get<float>(total + round_up(past + 1, kLanes)), *weights = inputs + total;
    for (int64_t channel = channels.begin; channel < channels.end; ++channel) {
      for (int64_t i = 0; i < past; ++i)
        inputs[i] = request.resumed < 0
                        ? 0
                        : read_float(history.dtype, history.at(block, request.resumed + i, channel));
      for (int64_t i = 0; i < request.count; ++i)
        inputs[past + i] = read_float(x.dtype, x.at(request.first + i, channel));
      widen(taps.dtype, taps.at(channel), past + 1, weights);
      const float bias = tap_bias ? read_float(tap_bias.dtype, tap_bias.at(channel)) : 0;
      for (int64_t i = 0; i < request.count; ++i) {
        const float sum = std::inner_product(weights, weights + past + 1, inputs + i, bias);
        mixed[(request.first + i) * x.width() + channel] = sum / (1 + std::exp(-sum));
      }
      const int64_t kept = request.keeps_steps ? total - 1 : past;
      for (int64_t i = 0; i < kept; ++i)
        narrow(inputs + total - kept + i, 1, history.dtype, history.at(block, i, channel));
    }
  }

  void load_unit_vector(const float* source, float scale, float* target) const {
    widen(DType::kFloat, reinterpret_cast<const char*>(source), depth(), target);
    scale /= std::sqrt(sum_of_squares(target, depth()) + 1e-6f);
    for (int64_t i = 0; i < depth(); i += kLanes) store(target + i, load(target + i) * scale);
  }

  void recur(const Request& request, int64_t head, const float* mixed) const {
    static thread_local Scratch scratch;
    const int64_t width = out.width(), stride = round_up(depth(), kLanes),
                  key_head = head / (heads() / key_heads());
    float* state = scratch.get<float>((width + 2) * stride + round_up(width, kLanes));
    float *query = state + width * stride, *key = query + stride, *result = key + stride;
    std::fill_n(state, width * stride, 0.f);
    for (int64_t v = 0; request.resumed >= 0 && v < width; ++v)
      widen(states.dtype, states.at(table.integer(request.row, request.resumed), head, v), depth(),
            state + v * stride);
    const float rate = std::exp(read_float(log_decay.dtype, log_decay.at(head)));

    for (int64_t step = 0; step < request.count; ++step) {
      const int64_t token = request.first + step;
      const float* row = mixed + token * x.width();
      load_unit_vector(row + key_head * depth(), 1 / std::sqrt(float(depth())), query);
      load_unit_vector(row + (key_heads() + key_head) * depth(), 1, key);
      const float* values = row + 2 * key_heads() * depth() + head * width;
      const float time = read_float(a.dtype, a.at(token, head)) + read_float(dt_bias.dtype, dt_bias.at(head));
      const float decay = std::exp(-rate * (time > 20 ? time : std::log1p(std::exp(time))));
      const float beta = beta_scale / (1 + std::exp(-read_float(b.dtype, b.at(token, head))));
      for (int64_t v = 0; v < width; ++v) {
        float* memory = state + v * stride;
        Vec recalled{}, answer{};
        for (int64_t i = 0; i < stride; i += kLanes) recalled += load(memory + i) * load(key + i);
        const float correction = beta * (values[v] - decay * sum(recalled));
        for (int64_t i = 0; i < stride; i += kLanes) {
          store(memory + i, decay * load(memory + i) + correction * load(key + i));
          answer += load(memory + i) * load(query + i);
        }
        result[v] = sum(answer);
        if (request.keeps_steps || step + 1 == request.count)
          narrow(memory, depth(), states.dtype,
                 states.at(table.integer(request.row, request.keeps_steps ? step : 0), head, v));
      }
      narrow(result, width, out.dtype, out.at(token, head));
    }
  }
};

}  // namespace

ASCEND_KERNEL(gated_delta_net) {
  const Layer layer{
      .out = arguments.tensor("out"),
      .x = arguments.tensor("x"),
      .b = arguments.tensor("b"),
      .a = arguments.tensor("a"),
      .taps = arguments.tensor("taps"),
      .tap_bias = arguments.optional_tensor("tap_bias"),
      .log_decay = arguments.tensor("log_decay"),
      .dt_bias = arguments.tensor("dt_bias"),
      .history = arguments.tensor("history"),
      .states = arguments.tensor("states"),
      .table = arguments.tensor("block_table"),
      .lengths = arguments.tensor("lengths"),
      .starts = arguments.tensor("query_starts"),
      .accepted = arguments.tensor("accepted"),
      .keeps_steps = arguments.tensor("keeps_steps"),
      .beta_scale = float(arguments.scalar("beta_scale")),
  };
  layer.check();
  return [layer](Team& team) {
    const std::vector<Request> requests = layer.read_requests();
    float* mixed = team.shared_floats(layer.x.rows() * layer.x.width());
    const Range rows = team.share(layer.out.rows());
    for (int64_t row = rows.begin; row < rows.end; ++row)
      std::memset(layer.out.row(row), 0, layer.out.width() * size_of(layer.out.dtype));
    for (const Request& request : requests) layer.convolve(request, team.share(layer.x.width(), 64), mixed);
    team.barrier();
    for (int64_t item = team.rank; item < int64_t(requests.size()) * layer.heads(); item += team.size)
      layer.recur(requests[item / layer.heads()], item % layer.heads(), mixed);
  };
}

}  // namespace ascend
