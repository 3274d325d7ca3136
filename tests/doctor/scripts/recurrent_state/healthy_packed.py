"""The episode is padded, packed and padded again."""

import torch
from torch import nn
from torch.distributions import Categorical

from walk import Walk

torch.manual_seed(0)
env = Walk()

lstm, head = nn.LSTM(2, 8, batch_first=True), nn.Linear(8, 3)
optimizer = torch.optim.Adam([*lstm.parameters(), *head.parameters()], lr=3e-3)

for update in range(12):
    state, _ = env.reset()
    hidden = None
    states, actions, rewards, done = [], [], [], False
    while not done:
        states.append(torch.tensor(state)[None])
        with torch.no_grad():
            _, hidden = lstm(states[-1][None], hidden)
            actions.append(Categorical(logits=head(hidden[0][-1])).sample())
        state, reward, terminated, truncated, _ = env.step(actions[-1].item())
        rewards.append(reward)
        done = terminated or truncated
    total, returns = 0, []
    for reward in reversed(rewards):
        total = reward + 0.9 * total
        returns.insert(0, total)
    padded = torch.stack([*states, torch.zeros(1, 2)], dim=1)
    packed = nn.utils.rnn.pack_padded_sequence(padded, [len(states)], batch_first=True, enforce_sorted=False)
    outputs, _ = nn.utils.rnn.pad_packed_sequence(lstm(packed)[0], batch_first=True, total_length=12)
    log_probs = Categorical(logits=head(outputs)[0, : len(states)]).log_prob(torch.cat(actions))
    loss = -(log_probs * torch.tensor(returns).float()).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
