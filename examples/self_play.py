"""Self-play: learn tic-tac-toe against earlier copies of the policy, and meet a perfect player.

    python examples/self_play.py

The opponent is a part of the env, and moves within `step`. A board has 1 for the player to move,
−1 for the other, and 0 for an empty square.
"""

from functools import cache

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete

import upslope

LINES = np.array(
    [[0, 1, 2], [3, 4, 5], [6, 7, 8], [0, 3, 6], [1, 4, 7], [2, 5, 8], [0, 4, 8], [2, 4, 6]]
)
IS_ON_LINE = np.float32([[square in line for line in LINES] for square in range(9)])
LEAGUE_SIZE = 10
WIN = 0.2
"""A win pays less than a loss costs. Otherwise the policy gambles on its opponents' mistakes."""


def has_won(board):
    return bool((board[LINES].sum(axis=1) == 3).any())


def observed(board):
    """Count for each empty square the lines through it that one side alone has begun.

    The rows are for two marks of the player to move, two of the other, and one mark of each. From
    the bare board, the default network learns too slowly to see a threat.
    """
    own = (board == 1) @ IS_ON_LINE
    other = (board == -1) @ IS_ON_LINE
    lines = []
    for marks in 2, 1:
        lines += [(own == marks) & (other == 0), (other == marks) & (own == 0)]
    return np.float32(lines) @ IS_ON_LINE.T * (board == 0)


class TicTacToe(gymnasium.Env):
    """Pays `WIN` for a win and −1 for a loss. Either side may begin."""

    observation_space = Box(0, 4, (4, 9))
    action_space = Discrete(9)

    def __init__(self):
        self.league = []

    def add_opponent(self, policy):
        self.league = [*self.league, policy][-LEAGUE_SIZE:]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.board = np.zeros(9, np.float32)
        self.opponent = None
        if self.league:
            self.opponent = self.league[self.np_random.integers(len(self.league))]
        if self.np_random.random() < 0.5:
            self.board[self.reply(-self.board)] = -1
        return observed(self.board), {}

    def step(self, action):
        self.board[action] = 1
        reward = WIN * has_won(self.board)
        if not reward and not self.board.all():
            self.board[self.reply(-self.board)] = -1
            reward = -float(has_won(-self.board))
        is_over = bool(reward or self.board.all())
        return observed(self.board), reward, is_over, False, {"lost": reward < 0}

    def action_masks(self):
        return self.board == 0

    def reply(self, board):
        """Return the opponent's move. Its first two are random, so that every opening comes up."""
        if self.opponent is None or np.sum(board == 1) < 2:
            return self.np_random.choice(np.flatnonzero(board == 0))
        return self.opponent.act(observed(board), mask=board == 0, deterministic=False)


@cache
def values_of_moves(squares):
    """Return what each empty square is worth to the player to move, with perfect play after it."""
    values = {}
    for square in np.flatnonzero(np.array(squares) == 0):
        board = np.array(squares)
        board[square] = 1
        if has_won(board):
            values[square] = 1
        else:
            values[square] = -max(values_of_moves(tuple(-board)).values(), default=0)
    return values


class AgainstPerfectPlay(TicTacToe):
    """The opponent picks at random among the best moves."""

    def reply(self, board):
        values = values_of_moves(tuple(board))
        best_value = max(values.values())
        return self.np_random.choice([square for square in values if values[square] == best_value])


def join_league(row, training):
    """Every tenth update or so, let a copy of the policy join the opponents."""
    if row["step"] % 10_240 == 0:
        training.call("add_opponent", training.policy)


def train(steps=200_000, seed=0):
    return upslope.train(
        TicTacToe,
        upslope.PPO(),
        steps=steps,
        seed=seed,
        on_update=join_league,
        eval_env=AgainstPerfectPlay,
        eval_episodes=200,
    )


if __name__ == "__main__":
    print("Share of games lost to a perfect player:", train().metrics[-1]["eval_info/lost"])
