"""Run GRPO with a tool: the model may call a calculator before it answers.

    python examples/calculator.py HuggingFaceTB/SmolLM2-135M-Instruct runs/calculator 50

From the command line, the same tool is `--rollout.tools examples/calculator.py:calculator`.
"""

import ast
import operator
import random
import sys

import treadle

OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}
# One worked example shows a small model how a call is written.
WORKED_EXAMPLE = [
    {"role": "user", "content": "What is 12 times 34?"},
    {
        "role": "assistant",
        "content": '<tool_call>{"name": "calculator", "arguments": {"expression": "12 * 34"}}</tool_call>',
    },
    {"role": "tool", "content": "408"},
    {"role": "assistant", "content": "408"},
]


def calculator(expression: str) -> float:
    """Works out an arithmetic expression.

    Args:
        expression: Numbers, brackets and the signs + - * /, such as (2 + 3) * 4.
    """
    if len(expression) > 200:
        raise ValueError("the expression is too long")
    tree = ast.parse(expression.strip(), mode="eval")
    return value_of(tree.body)


def value_of(node):
    """Return the value of a parsed expression. The text is never run, so names, calls and powers are refused."""
    match node:
        case ast.Constant(int(number) | float(number)):
            return number
        case ast.UnaryOp(ast.USub(), operand):
            return -value_of(operand)
        case ast.BinOp(left, sign, right) if type(sign) in OPERATORS:
            operation = OPERATORS[type(sign)]
            return operation(value_of(left), value_of(right))
    raise ValueError("use only numbers, brackets and + - * /")


def problems(count, seed):
    rng = random.Random(seed)
    rows = []
    for _ in range(count):
        left = rng.randint(11, 99)
        right = rng.randint(11, 99)
        question = {"role": "user", "content": f"What is {left} times {right}?"}
        rows.append({"prompt": [*WORKED_EXAMPLE, question], "answer": str(left * right)})
    return rows


def main(model, out, steps):
    options = treadle.GRPO(
        model=model,
        out=out,
        steps=int(steps),
        batch_size=2,
        reward="number",
        data=treadle.DataOptions(train=problems(1000, seed=0), valid=problems(16, seed=1)),
        optim=treadle.OptimOptions(lr=1e-5),
        rollout=treadle.RolloutOptions(tools=[calculator], max_turns=2, max_new_tokens=48),
        eval=treadle.EvalOptions(before_training=True),
    )
    return treadle.train(options)


if __name__ == "__main__":
    main(*sys.argv[1:])
