"""What any on-policy reinforcement learning method needs. Each algorithm has a subfolder on top of this.

A round takes `prompts`, continues them with the `policy` (`sampling`), has the user's function score the responses
(`scoring`), and compares them with the frozen `reference`. The results are `rollouts`, on which the algorithm trains.
"""
