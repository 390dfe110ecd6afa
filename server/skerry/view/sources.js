// Selects and lists the sources of a range of parts. All effects are entries or totals of `SourceTable`.

const MAX_PAGE_SOURCES = 6;
const MAX_PAGE_PAIRS = 3;
const MAX_SUMMARY_SOURCES = 3;

const compareByMagnitude = (a, b) => Math.abs(b.effect) - Math.abs(a.effect);

// Adds the table's rows from `first` to `last`, because a page cannot embed the sum of every possible selection.
function sumEffects({ parts, words }, [first, last]) {
  const count = last - first + 1;
  if (count >= parts.length)
    return new Map(words.map(({ effect, exact }, wordIndex) => [wordIndex, { wordIndex, effect, exact }]));
  const sums = new Map();
  for (const [wordIndex, effect, exact] of parts.slice(first, last + 1).flatMap((part) => part.effects)) {
    const sum = sums.get(wordIndex) ?? { wordIndex, effect: 0, exactParts: 0 };
    const exactParts = sum.exactParts + exact;
    sums.set(wordIndex, { wordIndex, effect: sum.effect + effect, exactParts, exact: exactParts === count });
  }
  return sums;
}

// Returns the significant words and pairs of a range. The words of those pairs are always listed.
function selectSources(data, [first, last]) {
  const effects = sumEffects(data, [first, last]);
  const ranked = [...effects.values()].sort(compareByMagnitude);
  const maxEffect = Math.abs(ranked[0]?.effect ?? 0);
  const strong = ranked.filter(
    ({ effect }) => Math.abs(effect) >= Math.max(data.minEffect, MIN_SOURCE_RATIO * maxEffect),
  );

  const pairs = [];
  const rangePairs = data.parts.flatMap(({ pairs: partPairs }, part) =>
    first <= part && part <= last ? partPairs.map((pair) => ({ ...pair, part })) : [],
  );
  for (const pair of rangePairs.sort(compareByMagnitude)) {
    const isStrong = Math.abs(pair.effect) >= Math.max(data.minPairEffect, MIN_PAIR_RATIO * maxEffect);
    const isNew = !pairs.some((other) => String(other.words) === String(pair.words));
    if (isStrong && isNew && pairs.length < MAX_PAGE_PAIRS) {
      const weight = Math.min(Math.abs(pair.effect) / data.absMax, 1);
      pairs.push({ ...pair, weight, kind: pair.effect > 0 ? "synergy" : "redundancy" });
    }
  }
  const listed = new Set([
    ...strong.slice(0, MAX_PAGE_SOURCES).map(({ wordIndex }) => wordIndex),
    ...pairs.flatMap((pair) => pair.words),
  ]);
  for (const wordIndex of [...listed])
    for (const copy of data.words[wordIndex].copies?.slice(0, MAX_PAGE_SOURCES) ?? []) listed.add(copy);
  const sources = ranked.filter(({ wordIndex }) => listed.has(wordIndex)).sort((a, b) => b.effect - a.effect);
  return { effects, sources, pairs, ranks: new Map(sources.map(({ wordIndex }, index) => [wordIndex, index + 1])) };
}

// Returns the list's heading and rows. `quotePart` is given if a pair must name which of several parts it is for.
function renderSourceList(data, { sources, pairs, ranks }, title, quotePart, bindRow) {
  function createRow(className, words, effect, cells) {
    const item = createElement("li", className, ...cells, createElement("b", "", formatEffect(effect, data.absMax)));
    bindRow(item, words);
    return item;
  }
  const sourceRows = sources.map((source) => {
    const { copiesNote, excerpt, speaker } = data.words[source.wordIndex];
    const [before, text, after] = excerpt;
    const word = createElement("mark", source.exact ? "" : "estimate", text);
    setColor(word, source.effect / data.absMax);
    const rank = createElement("span", "badge", ranks.get(source.wordIndex));
    const cells = [rank, createElement("bdi", "", before, word, after), createElement("small", "", speaker)];
    if (copiesNote) cells[1].append(createElement("small", "copies", `repeated text: ${copiesNote}`));
    return createRow("source", [source.wordIndex], source, cells);
  });
  const pairRows = pairs.map((pair) => {
    const caption = createElement("small", "", ` ${pair.kind}`, ...(quotePart ? [", for ", quotePart(pair.part)] : []));
    const cells = [
      createElement("span", `sample ${pair.kind}`),
      createElement("span", "", ...renderNames(data, pair.words), caption),
    ];
    return createRow("pair", pair.words, pair, cells);
  });
  const rows = sources.length
    ? createElement("ol", "", ...sourceRows, ...pairRows)
    : createElement("p", "", data.noEffectMessage);
  return [
    createElement("div", "title", createElement("span", "", ...title), createElement("span", "", "in context")),
    rows,
  ];
}

// Returns the nodes of a line with the strongest sources or, if no single word is significant, the strongest pair.
function renderSummary(data, { sources, pairs }) {
  const strong = sources.filter(({ effect }) => Math.abs(effect) >= data.minEffect).sort(compareByMagnitude);
  const items = strong.length ? strong.slice(0, MAX_SUMMARY_SOURCES) : pairs.slice(0, 1);
  const nodes = items.flatMap((item, index) => [
    index ? ", " : "from ",
    ...renderNames(data, item.words ?? [item.wordIndex]),
    ` ${formatEffect(item, data.absMax)}`,
  ]);
  return items.length ? nodes : [data.noEffectMessage];
}
