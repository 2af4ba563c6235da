// Marks the words in which one run's output differs from the first run's.

import { make } from "evalpipe/dom";

const MOST_CELLS = 16_000_000;

const words = (text) => text.match(/[\p{sc=Han}\p{sc=Thai}]|[\p{L}\p{M}\p{N}]+\s*|[\s\S]\s*/gu) || [];

// The words of `after`, with those that `before` lacks marked, and those that it lost struck out.
export function wordDiff(before, after) {
  const [a, b] = [words(before), words(after)];
  if (a.length * b.length > MOST_CELLS) return [make("small", "", "Too long to compare by words.\n"), after];
  const same = (i, j) => a[i].trim() === b[j].trim();
  const common = Array.from({ length: a.length + 1 }, () => new Uint16Array(b.length + 1));
  for (let i = a.length - 1; i >= 0; i--) {
    for (let j = b.length - 1; j >= 0; j--) {
      common[i][j] = same(i, j) ? common[i + 1][j + 1] + 1 : Math.max(common[i + 1][j], common[i][j + 1]);
    }
  }
  const parts = [];
  function add(tag, word) {
    if (parts.at(-1)?.localName === tag) parts.at(-1).append(word);
    else parts.push(make(tag, "", word));
  }
  let [i, j] = [0, 0];
  while (i < a.length || j < b.length) {
    if (i < a.length && j < b.length && same(i, j)) {
      add("span", b[j++]);
      i++;
    } else if (j === b.length || (i < a.length && common[i + 1][j] >= common[i][j + 1])) add("del", a[i++]);
    else add("ins", b[j++]);
  }
  return parts;
}
