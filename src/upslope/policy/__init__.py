"""From a raw observation to an env action, and the file that stores how. All of it is NumPy.

`model.py` has the `Agent`, which takes an observation through these steps:

    observation_layout.py   packs any observation into an array
    observation_encoder.py  turns that into the network's features
    architecture.py         says which layers read them, and memory.py adds an LSTM
    masks.py                rules out the illegal choices
    distributions.py        draws an action from the network's outputs
    action_layout.py        unpacks that into what the env takes

`policy.py` offers an agent to users, and `file.py` saves and loads it.
"""
