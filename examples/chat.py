"""A chat in the terminal. An empty line, or the end of the input, ends it.

python examples/chat.py [MODEL] [--temperature 0]
"""

import argparse

import ggjit as gg

parser = argparse.ArgumentParser(description="Chat with a model.")
parser.add_argument(
    "model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a file, folder or hub name"
)
parser.add_argument("--temperature", type=float, default=0.8)
options = parser.parse_args()


def ask() -> str:
    try:
        return input("> ").strip()
    except EOFError:
        return ""


with gg.load(options.model) as model:
    messages = []
    while question := ask():
        messages.append({"role": "user", "content": question})
        answer = ""
        for piece in model.chat(messages, temperature=options.temperature, stream=True):
            print(piece, end="", flush=True)
            answer += piece
        print()
        messages.append({"role": "assistant", "content": answer})
