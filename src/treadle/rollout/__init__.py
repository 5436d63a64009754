"""RL rollouts: sampling them, scoring them, and turning them into training batches.

Start with the record in rollout.py, and with `Episodes._run_episode` in episodes.py. One GRPO rollout goes this way:

1. Sample.      generation.py takes an episode's prompts, and actor.py starts one `Dialogue` for each rollout. The
                dialogue is in dialogue.py for a plain reply, in envs/multi_turn.py for tools and environments, and in
                envs/agent.py for agents. It calls the policy through one of backends/. By default that is
                in_process.py: rounds.py collects the calls, and `Sampler.sample` answers them.
2. Score.       scoring.py gives the finished rollouts to the functions and models in rewards/.
3. Advantages.  The task (tasks/grpo.py) turns a step's groups into an `ExperienceBatch` (experience.py).
4. Train.       `Episodes.next` hands that to the loop, with the loss in tasks/rl/policy_loss.py as its objective.
                docs/architecture.md follows it from there, under "From a batch to its gradient".

An *episode* is one round of generation, for one or more steps' prompts. A *rollout* is one trajectory in it.
journal.py stores the results of the first two steps as they come, so that a resume repeats neither.
"""
