// The source of rows that are inside the page, as in report.html.

import { textsIn } from "evalpipe/values";

const DATASET_ORDER = "(dataset)";

async function unpacked(base64) {
  const bytes = Uint8Array.from(atob(base64), (character) => character.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"))).json();
}

// What a search looks in: the values, and not the names of their fields.
function searchedText(row) {
  const ofTrial = (trial) => [
    textsIn(trial.output),
    trial.transcript?.map(([, said]) => said),
    trial.error,
    trial.results.map((result) => [result.label, result.explanation, result.error]),
  ];
  const sides = row.runs.filter(Boolean).map((side) => [side.id, textsIn({ pairs: side.fields }), side.trials.map(ofTrial)]);
  return sides.flat(Number.POSITIVE_INFINITY).join("\n").toLowerCase();
}

export async function embeddedSource(base64) {
  const { rows, sortKeys, members } = await unpacked(base64);
  const keys = new Map([...sortKeys, [DATASET_ORDER, rows.map((row) => row.index)]]);
  const bits = new Map(members);
  const texts = [];

  function matches(place, { filters, search }) {
    if (!filters.every((key) => bits.get(key)?.[place] === "1")) return false;
    if (search) texts[place] ??= searchedText(rows[place]);
    return !search || texts[place].includes(search.toLowerCase());
  }

  function order({ sort, reversed }) {
    const key = keys.get(sort) ?? keys.get("");
    return (a, b) => {
      if (key[a] === null || key[b] === null) return (key[a] === null) - (key[b] === null);
      return reversed ? key[b] - key[a] : key[a] - key[b];
    };
  }

  return {
    size: rows.length,
    row: (index) => rows.find((row) => row.index === index),
    page(view, offset, limit) {
      const places = [...rows.keys()].filter((place) => matches(place, view)).sort(order(view));
      return { count: places.length, rows: places.slice(offset, offset + limit).map((place) => rows[place]) };
    },
  };
}
