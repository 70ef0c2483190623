// Quarto's search looks for the query as one phrase. This takes the place of its index, and looks for each word.

const wordsOf = (text) => text.toLowerCase().match(/[\p{L}\p{N}]+/gu) ?? [];
const stem = (word) => (word.length > 4 ? word.replace(/(ing|ed|ies|es|s|e|y)$/, "") : word.replace(/[es]$/, "")) || word;
const count = (words, start) => words.filter((word) => word.startsWith(start)).length;

window.Fuse = class {
  entries = [];

  add(item) {
    const page = wordsOf(`${item.title} ${item.crumbs?.at(-1) ?? ""}`);
    this.entries.push({ item, page, heading: wordsOf(item.section), text: wordsOf(item.text) });
  }

  /** Entries that have every word. Titles and headings count most, then words that stand close, then frequent ones. */
  search(query, { limit = 20 } = {}) {
    const stems = wordsOf(query).map(stem);
    const scored = this.entries.map(({ item, page, heading, text }) => {
      const scores = stems.map((start) => {
        const often = count(text, start);
        const titles = (count(page, start) ? (heading.length ? 2 : 3) : 0) + (count(heading, start) ? 2.5 : 0);
        return titles + (2 * often) / (often + 1 + text.length / 200);
      });
      const near = (_, at) => stems.every((start) => count(text.slice(at, at + stems.length + 2), start));
      const found = stems.length && scores.every(Boolean);
      return { item, score: found ? scores.reduce((a, b) => a + b) + (text.some(near) ? 2 : 0) : 0 };
    });
    return scored.filter(({ score }) => score).sort((a, b) => b.score - a.score).slice(0, limit);
  }
};
