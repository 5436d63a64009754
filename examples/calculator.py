"""GRPO with a tool: the model may call a calculator before it answers.

    python examples/calculator.py HuggingFaceTB/SmolLM2-135M-Instruct runs/calculator 50

From the command line, the same tool is `--rollout.tools examples/calculator.py:calculator`.
"""

import ast
import operator
import random
import sys

import treadle

OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}


def calculator(expression: str) -> float:
    """Works out an arithmetic expression.

    Args:
        expression: Numbers, brackets and the signs + - * /, such as (2 + 3) * 4.
    """

    def value(node):  # The text is parsed and never run, so names, calls and powers mean nothing here.
        match node:
            case ast.Constant(int(number) | float(number)):
                return number
            case ast.UnaryOp(ast.USub(), operand):
                return -value(operand)
            case ast.BinOp(left, sign, right) if type(sign) in OPERATORS:
                return OPERATORS[type(sign)](value(left), value(right))
        raise ValueError("use only numbers, brackets and + - * /")

    if len(expression) > 200:
        raise ValueError("the expression is too long")
    return value(ast.parse(expression.strip(), mode="eval").body)


def problems(count, seed):
    draw = random.Random(seed)
    pairs = [(draw.randint(11, 99), draw.randint(11, 99)) for _ in range(count)]
    # One worked example shows a small model how a call is written.
    shown = [
        {"role": "user", "content": "What is 12 times 34?"},
        {
            "role": "assistant",
            "content": '<tool_call>{"name": "calculator", "arguments": {"expression": "12 * 34"}}</tool_call>',
        },
        {"role": "tool", "content": "408"},
        {"role": "assistant", "content": "408"},
    ]
    return [
        {"prompt": [*shown, {"role": "user", "content": f"What is {a} times {b}?"}], "answer": str(a * b)}
        for a, b in pairs
    ]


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
