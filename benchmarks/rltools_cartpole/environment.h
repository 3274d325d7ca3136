// CartPole as a C++ env for RLtools. Its PPO takes only continuous actions, so the sign pushes.
#include <cmath>
#include <rl_tools/rl/environments/environments.h>
#include <rl_tools/rl/environments/operations_generic.h>

template <typename Number, typename Index>
struct CartPole : rl_tools::rl::environments::Environment<Number, Index> {
    using T = Number;
    using TI = Index;
    struct State { static constexpr TI DIM = 4; T x[4]; };
    struct Parameters {};
    struct Observation { static constexpr TI DIM = 4; };
    using ObservationPrivileged = Observation;
    static constexpr TI N_AGENTS = 1, ACTION_DIM = 1, EPISODE_STEP_LIMIT = 500;
};

template <typename T, typename TI>
using ENVIRONMENT_FACTORY = CartPole<T, TI>;

#define HOOK template <typename D, typename T, typename TI, typename... Rest>
#define ENV D& device, const CartPole<T, TI>&
#define PARAMETERS typename CartPole<T, TI>::Parameters&
#define STATE typename CartPole<T, TI>::State&

namespace rl_tools {
HOOK void malloc(ENV) {}
HOOK void free(ENV) {}
HOOK void init(ENV) {}
HOOK void initial_parameters(ENV, PARAMETERS) {}
HOOK void sample_initial_parameters(ENV, PARAMETERS, Rest&...) {}
HOOK void initial_state(ENV, PARAMETERS, STATE state) { state = {}; }

template <typename D, typename T, typename TI, typename R>
void sample_initial_state(ENV, PARAMETERS, STATE state, R& rng) {
    for (T& x : state.x) x = random::uniform_real_distribution(device.random, T(-0.05), T(0.05), rng);
}

template <typename D, typename T, typename TI, typename A, typename R>
T step(ENV, PARAMETERS, const STATE state, const Matrix<A>& action, STATE next, R&) {
    const T sine = std::sin(state.x[2]), cosine = std::cos(state.x[2]), spin = state.x[3];
    const T push = ((get(action, 0, 0) > 0 ? 10 : -10) + 0.05f * spin * spin * sine) / 1.1f;
    const T turn = (9.8f * sine - cosine * push) / (0.5f * (4.f / 3 - cosine * cosine / 11));
    const T rates[4] = {state.x[1], push - 0.05f * turn * cosine / 1.1f, spin, turn};
    for (int i = 0; i < 4; i++) next.x[i] = state.x[i] + 0.02f * rates[i];
    return 0.02f;
}

HOOK T reward(ENV, PARAMETERS, const STATE, const Rest&...) { return 1; }

HOOK bool terminated(ENV, PARAMETERS, const STATE state, Rest&...) {
    return std::abs(state.x[0]) > 2.4f || std::abs(state.x[2]) > 0.20943951f;
}

template <typename D, typename T, typename TI, typename O, typename R>
void observe(ENV, const PARAMETERS, const STATE state, const typename CartPole<T, TI>::Observation&,
             Matrix<O>& observation, R&) {
    for (int i = 0; i < 4; i++) set(observation, 0, i, state.x[i]);
}
}

#undef HOOK
#undef ENV
#undef PARAMETERS
#undef STATE
