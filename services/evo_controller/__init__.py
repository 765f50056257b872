"""The evo-controller: it watches each agent's fitness, and asks for training when that stalls."""
