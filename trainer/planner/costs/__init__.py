"""The cost model: what a step costs under a plan. It chooses the shardings, and predicts the step.

`work` counts what the tables make each worker do, and `dense` what the dense model does. `traffic`
spreads the exchanges over the links, and `step_time` turns all of it into seconds on H100s.
"""
