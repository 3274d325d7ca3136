"""A curriculum: start near a maze's exit, and move the start back as the agent masters it.

    python examples/maze.py

Only the exit pays, and a move into a wall ends the episode. From the true start, random moves never
find the way out.
"""

import gymnasium
from gymnasium.spaces import Discrete

import upslope

WALLS = """\
.#.....
.#.###.
.#..##.
.##.##.
....##E""".splitlines()
MOVES = [(-1, 0), (1, 0), (0, -1), (0, 1)]
EXIT = (4, 6)
TIME_LIMIT = 80


def moved(cell, move):
    """Return the cell that a move leads to, which is the same one if a wall is in the way."""
    row = cell[0] + move[0]
    column = cell[1] + move[1]
    is_inside = 0 <= row < len(WALLS) and 0 <= column < len(WALLS[0])
    if is_inside and WALLS[row][column] != "#":
        return row, column
    return cell


def cells_by_distance():
    """List the cells, from the exit to the one that is farthest from it."""
    cells = [EXIT]
    for cell in cells:
        for move in MOVES:
            if moved(cell, move) not in cells:
                cells.append(moved(cell, move))
    return cells


CELLS = cells_by_distance()
FARTHEST = len(CELLS) - 1


class Maze(gymnasium.Env):
    """Starts in one of the `level` cells that are nearest to the exit, or else in the farthest."""

    observation_space = Discrete(len(CELLS))
    action_space = Discrete(len(MOVES))

    def __init__(self, level=None):
        self.level = level

    def raise_level(self):
        self.level = min(self.level + 1, FARTHEST)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        start = FARTHEST
        if self.level is not None:  # The easier starts stay in, so that some reward always comes.
            start = self.np_random.integers(1, self.level + 1)
        self.cell = CELLS[start]
        self.time = 0
        return start, {}

    def step(self, action):
        cell = moved(self.cell, MOVES[action])
        is_out = cell == EXIT
        is_over = is_out or cell == self.cell
        self.cell = cell
        self.time += 1
        return CELLS.index(self.cell), float(is_out), is_over, self.time == TIME_LIMIT, {}


def raise_level(row, training):
    """Move the start back once most of the last episodes have found the exit."""
    if row["return"] is not None and row["return"] > 0.8:
        training.call("raise_level")


def train(steps=300_000, seed=0):
    return upslope.train(
        Maze,
        upslope.PPO(),
        steps=steps,
        seed=seed,
        env_options={"level": 2},
        eval_env_options={"level": None},
        on_update=raise_level,
    )


if __name__ == "__main__":
    print("Share of episodes that reach the exit:", train().metrics[-1]["eval_return"])
