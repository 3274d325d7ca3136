"""Turns what the recorder saw of a script into facts, which are all that a rule may read.

`facts.py` joins the stages, and is the place to start.

Glossary:

- An *op* is one tensor, with the torch call that made it. The *tape* is the record of all ops.
- A *layer* is a call that applies weights. It is known by a number, that of its weight's op.
- A *head* is a layer that no other layer reads: the last of a policy, or of a critic.
- A *row* is one input in one forward pass. Rows are numbered through the whole trace.
- A *state* is a fingerprint of an input, so two rows that read the same input have one state.
- A *step* is one action in one env. Steps too are numbered through the whole trace.
- A *batch* is the rows of the policy that the loss of one backward pass holds.
- An *update* is the backward passes between two env steps, such as all of PPO's minibatches.
- A *rollout* is the run of steps that one update learns from.
- A *site* is a file of the user's, and a line in it.

An array of rows, steps or states holds -1 where one is not known.

Facts are worked out on first use, and roughly in this order:

1. What happened, and which threads learn? `trace`, `learners`.
2. Which row is behind each number? `graph`, `numbering`, `sequences`.
3. Which network is the policy, and what did it offer and draw? `policy_heads`, `probabilities`,
   `samples`.
4. What did the env do? `steps`, `step_reader`, and for the whole run `play` and `warm_up`.
5. What is in each loss, and from which step is each of its rows?
   For a policy gradient: `log_probs`, `hand_gaussian`, `surrogate`, `batches`, `updates`,
   `matching`. For a value-based script: `estimates`, `observations`, `replay`.
6. How does learning behave? `consistency`, `copies`, `dynamics`, `movement`, `exploration`.
7. Which weight did each step get, beside which rewards and values?
   For a policy gradient: `advantages`, `values`, `rollouts`, `rollout_builder`.
   For a value-based script: `bootstraps`, `targets`.
8. Which way of computing returns explains those weights? `return_models`, `predictions`,
   `least_squares`, `regression`, `neighbours`, `audit`.
9. Which line is to blame? `sites`, `definitions`, `landmarks`.
"""
