def answer(question, wrong=False):
    return "" if wrong else question.upper()


def same(output, expected):
    return output == expected
