import httpx

import evalpipe as ep


def answer(question):
    body = f'{{"model": "m", "messages": [{{"role": "user", "content": "{question}"}}]}}'
    reply = httpx.post("http://127.0.0.1:18099/v1/chat/completions", content=body).json()
    ep.Model("m").embed([question])
    return reply["choices"][0]["message"]["content"] + ep.Model("m").complete(question)
