"""A few steps of TRL's GRPO, in which a small language model writes CUDA kernels: `make grpo`."""

import argparse

from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from ptxgym.agents import KernelReward
from ptxgym.envs import KERNELS

# A model this small writes no kernel unaided, and GRPO learns nothing while all rewards are equal.
# So it is shown a slow answer, which it copies with mistakes.
SLOW_ANSWER = """```cuda
// launch: add<<<n, 1>>>(x, y, z, n)
__global__ void add(const float* x, const float* y, float* z, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) z[i] = x[i] + y[i];
}
```"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--out", default="runs/grpo")
    arguments = parser.parse_args()

    prompt = [
        {"role": "user", "content": KERNELS["vector-add"].describe()},
        {"role": "assistant", "content": SLOW_ANSWER},
        {"role": "user", "content": "Write the same block again, with its launch comment."},
    ]
    rows = [{"prompt": prompt, "task": "vector-add"}] * arguments.steps
    settings = GRPOConfig(
        arguments.out,
        max_steps=arguments.steps,
        num_generations=6,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=3,
        max_completion_length=128,
        temperature=0.7,
        learning_rate=1e-5,
        bf16=False,
        gradient_checkpointing=False,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    with KernelReward() as reward:
        data = Dataset.from_list(rows)
        trainer = GRPOTrainer(arguments.model, reward, settings, train_dataset=data)
        trainer.train()
    for entry in trainer.state.log_history:
        if "reward" in entry:
            print(
                f"step {entry['step']}: reward {entry['reward']:.2f} ± {entry['reward_std']:.2f},"
                f" gradient norm {entry['grad_norm']:.2f}"
            )


if __name__ == "__main__":
    main()
