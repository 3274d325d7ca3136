"""Every tuned number by which the doctor judges a script, each with its reason.

Limits on size and time stand beside the code that they bound. So do the optimizer's step sizes and
the order in which the audit searches, which decide how soon a model is found.
"""

# How much must be seen before a rule speaks.
MIN_STEPS = 20
"""Env steps, for a share of them to mean anything."""
MIN_ROWS = 10
"""Rows of a loss, for a median over them."""
MIN_REPEATS = 3
"""What happens this often is a habit of the script, and no accident of its start."""
MIN_STATES = 8
"""Distinct states. With fewer, a unit may be silent or an output constant by chance."""
NEARLY_ALL = 0.9
"""A share that means "always", but allows for states that repeat by chance."""

# The audit of the returns. Residuals are relative to the spread of the advantages.
EXACT = 1e-3
"""A model fits. Correct scripts reach 1e-7, and the nearest wrong model rarely 1e-2."""
EXACT_WITH_FAULTS = 1e-4
"""The same for two mistakes at once, which together can imitate an unknown reward."""
CERTAIN = 3e-5
"""A correct model fits so well that no mistaken one needs to be tried."""
ROUNDING = 2e-6
"""What float32 leaves. Residuals below this do not rank models."""
MIN_SPARE_ROWS = 10
"""A fit proves nothing unless it has this many more rows than free numbers."""
MIN_SPARE_SHARE = 0.2
"""Nor unless this share of its rows is spare."""
FAULT_COST = 0.7
"""In powers of ten: a mistaken model must fit five times better than a correct one."""
NEEDED = 10
"""A term of a model is in use if the residual grows by this factor without it."""
SMALL_BATCH = 8
"""With fewer rows in a batch, a scale and an offset for each batch would fit nearly anything."""
UNRELATED = 0.5
"""With this residual, the advantages have little to do with the rewards."""
MYOPIC = 0.02
"""A discount below this credits an action with nothing that follows."""
SPARSE_REWARDS = 0.3
"""Only where rewards are rarer than this can each one be taken to end a rally."""
MIN_LOG_PROBABILITY = -9
"""Below this, the small number that scripts add before a logarithm bends the advantage."""
MIN_RUN = 12
"""Actions alone identify a run of steps only if it is this long."""
ONE_SIGN = 0.8
"""The share of batches or updates that must agree on a sign. Momentum and noise flip a few."""
ROUGH = 0.2
"""Above this residual, a fit's γ and λ mean nothing."""
ALIKE_ADVANTAGES = 1e-4
"""With less spread than this, relative to their size, a batch's advantages are only rounding."""
ALL_ROWS = 0.99
"""A fit that covers this share of the rows has left none out that matter."""
MOST_ROWS = 0.7
"""With this share, only the ends of episodes and rollouts remain in doubt."""
NEAR_INPUT = 0.1
"""In units of the inputs' spread: how near a critic's input must be to a final observation."""

# When two numbers count as equal.
SAME_ACTION = 1e-5
"""Float32's rounding, for actions of usual size."""
SAME_LOG_PROBABILITY = 1e-4
"""The same, after a logarithm and a sum over dimensions."""
RECOMPUTED = 1e-3
"""For a number that went through a tanh and back, or a constant typed to four places."""
CONSTANT_OUTPUT = 1e-7
"""Outputs that vary less than this differ only in their last bit."""

# Acting against learning.
PROBABILITY_TOLERANCE = 2e-3
"""Above float32's rounding, and above the 1e-8 to 1e-3 that scripts add for safety."""
OUTPUT_TOLERANCE = 1e-2
"""Of a network's outputs, relative to their size. Half precision stays within it."""
MATERIAL_GAP = 0.02
"""A gap in probability below this is a warning: one usual update moves a policy as far."""
DISAGREEING = 0.05
"""The share of rows that must differ. A few may be matched to the wrong step."""
DISAGREEING_IN_A_RACE = 0.5
"""The same, where other workers change the weights in the middle of a forward pass."""
MISMATCHED_ACTIONS = 0.02
"""The share of actions that may differ from the draws, for the same reason."""
ACTION_DISORDER = 0.1
"""Wrapping an angle breaks the order of the actions in fewer places than this."""
GREEDY_SIGMAS = 6
"""Standard deviations from what sampling would give. Chance reaches it once in 1e9 scripts."""

# PPO.
RATIO_MISS = 0.05
"""How far the ratio's change may miss the probability's, relative to that change."""
MIN_LATER_RATIOS = 50
"""Rows whose ratio is 1 after the weights have moved, to rule out steps with no gradient."""
INSIDE_ANY_CLIP = 0.02
"""A ratio this near 1 is not clipped. If its row gets no gradient, a mask is the cause."""
TANH_CORRECTION_MISS = 0.02
"""How closely a log-ratio must equal the tanh's correction, given the small number added in it."""
DUAL_CLIP = 0.1, 2
"""Outside this range of ratios, a dual clip rightly gives no gradient."""

# Updates.
LONG_ACCUMULATION = 40
"""Backward passes. Few scripts add up more before one step."""
UNSYNCED_UPDATES = 6
"""An acting copy may lag on purpose, but rarely by this many updates."""
OLD_ROWS = 0.3
"""The share of an update that is old data, for its memory to count as never emptied."""
EARLY_UPDATES = 10
"""Later, a large step may be a real discovery."""
LONG_STEP = 1.0
"""A KL divergence across one update. PPO aims at about 0.02."""
COLLAPSED = 0.97
"""One action's mean probability, at which the others are hardly tried."""

# Numerics.
LARGE_INPUT = 25
"""A feature's root mean square. Classic control stays below 10, and raw pixels reach 100."""
SMALL_INPUT = 0.02
"""The largest input. Pixels that are divided by 255 twice reach 0.004."""
HUGE_CRITIC_ERROR = 500
"""More than Adam's usual steps can close in a usual run."""
TINY_RETURN = 0.03
"""A new critic's outputs vary by 0.1 or more, and the noise of its steps by about this much."""
LARGE_CRITIC_ERROR = 30
SWAMPING = 100
"""An error of the first size does harm if its gradient is this many times the policy's."""
DEAD_LAYER = 0.05
"""The share of a layer's units that are still alive. About half is usual."""
CUT_LOGITS = 0.01
"""The share of logits that a ReLU zeroes. Each has lost its gradient."""
FLAT_TANH = 0.999
SATURATED = 0.5
"""The share of a rollout's actions beyond that. Good bang-bang policies get there only late."""
MIN_PIXELS = 100
"""A smaller input is taken for a vector of features."""
MIN_FRAMES = 30
INERTIA = 0.2
"""The correlation of motion from step to step, over that many frames, that shows velocity."""
SAME_BY_CHANCE = 1e-4
"""The chance that two independent workers would have taken the same actions."""

# Value-based scripts.
FEW_ROWS = 0.5
"""A fit on a smaller share of the replayed rows says nothing of the rest."""
SAME_INPUT = 1e-5
"""Relative to the inputs' size: what float32 leaves of an observation that was rescaled."""
HEAVY_DROPOUT = 0.1
"""Some algorithms drop 1% of their critics' units on purpose."""
SHORTEST_TARGET_LAG = 100
"""A run with fewer gradient steps may just have ended before its first refresh."""
LONGEST_TARGET_LAG = 10_000
"""Gradient steps between two refreshes of a target network, in DQN's own paper. Few wait longer."""

# Settings.
TREND_SIGMAS = 3
"""Standard errors by which the returns must change, to be said to rise or fall."""
USUAL_RUN = 1_000_000
"""Env steps, where the length of a script's own loop cannot be read."""
SHORTEST_RUN = 50_000
"""Env steps. A script that plans fewer may have been shortened for a trial."""
LONG_PLAY = 500
"""Env steps. A script that takes fewer and never learns may only be trying its env out."""
SMALL_WEIGHT = 0.02
"""The root mean square of the weights, in a wide network that has just been built."""
USUAL_WEIGHT_STEP = 3e-3
"""Relative to the weights: about what Adam at 1e-3 does to a small network."""
SHORT_WEIGHT_STEP = 3e-4
"""A tenth of that. With longer steps, it is the run that is too short."""
LONG_WEIGHT_STEP = 0.15
"""Adam's first steps are this long at about 0.02."""
RISKY_WEIGHT_STEP = 0.05
"""At about 0.007. Such steps count only if the returns were seen not to rise."""
SHORT_REACH = 0.5
USUAL_REACH = 5
"""The sum of a run's steps, relative to the weights. Most steps are noise, so runs that learn need
several times the weights' size."""
SMALL_UPDATE = 100
"""Env steps. With more, an update that goes too far is the learning rate's fault."""
KL_PER_STEP = 1e-4
USUAL_KL_PER_STEP = 2e-5
"""How far an update moves the policy, for each step of data. PPO aims at 0.01 for 500 or more."""
MOSTLY_NOISE = 0.25
"""The share of a gradient that is signal, below which it is nearly all noise."""
SOFT_ENTROPY = 1.5
"""How many times the rewards' spread the entropy term of a soft target may have."""
LARGE_ENTROPY = 0.15
USUAL_ENTROPY = 0.01
"""The entropy's weight, relative to the advantages."""
STANDS_OUT = 0.1
"""Of the largest distance from the usual reward."""
FADED = 0.01
"""What the discount leaves of an outcome. Less is lost in the noise of the estimates."""
FADED_RATE = 0.01
"""A schedule that leaves this share of the learning rate has ended the learning."""
TINY_REPLAY = 8
"""Rows in a gradient step. DQN's paper has 32."""
FEW_REFRESHES = 4
"""Of a target network, in a whole run. Rewards travel back one step with each."""
LONG_SEARCH = 20_000
"""Env steps without any change in the reward. Few runs recover from that."""
SMALL_MEMORY = 500
"""Steps: a few episodes. Even tutorials for CartPole keep thousands."""

# Exploration.
MIN_CHOICES = 100
"""Actions, to know the share of random ones to about 0.1."""
MOSTLY_RANDOM = 0.5
"""With a larger ε, the returns are nearer those of random play than the network's."""
RARELY_RANDOM = 0.1
"""The usual floor of ε."""
HIGHEST_FLOOR = 0.15
"""The same, with the noise of its estimate."""
CLEAR_FALL = 0.4
"""Of ε from the first ten actions to its floor. A constant ε rarely seems to fall so far."""
HELD_ACTIONS = 0.7
"""The share of actions that repeat the last. Of two random ones, half do."""
HARDLY_RANDOM = 0.02
"""Too little for a constant ε."""
SEEN_OF_RUN = 0.1
"""The share of a run that must be seen to extrapolate ε. Some schedules hold it at first."""
FEW_RANDOM_STEPS = 300
BRIEF_SHARE = 0.03
"""Exploration is brief if it is below both of these: in steps, and as a share of the run."""
LITTLE_NOISE = 0.005
"""Of the actions' range. TD3's paper adds 0.05."""

SWAMPING_NOISE = 0.38
"""Of the actions' range. From one step to the next, uniform actions change by a third."""
PART_OF_RANGE = 0.6
"""A policy that can reach only this share of the range lacks its strongest actions."""
UNIT_RANGE = 10
"""Bounds that are no further apart than this suit a policy's unscaled output."""
NARROW_ACTIONS = 0.1
"""The share of the actions' range that they must cover. A Gaussian of deviation 1 covers less where
the bounds pass about ±30."""

# Evaluation.
RELATED_WEIGHTS = 0.6
MIN_WEIGHTS = 60
"""The correlation of two networks' weights. Over that many, its standard error is 0.13."""
EXPLORING = 0.25
"""The share of random actions in an evaluation. DQN's paper evaluates with 0.05."""
LOST_GAIN = 0.7
"""The share of what training gained that an evaluation must lose. Its settings differ a little."""
OTHER_SCALE = 0.4
"""Of the inputs' size. A running normalizer drifts by less between training and evaluation."""
FEWEST_PIXELS = 64
"""An input of this many numbers from 0 to 255 is taken for an image of 8 × 8 or more."""
