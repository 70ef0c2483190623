// Quarto's search looks for the query as one phrase. This takes the place of its index, and looks for each word.

// What readers call the subject of each page, whether or not the page says so.
const KEYWORDS = {
  "README": "install package pip requirements start quickstart demo",
  "docs/api": "api reference function argument parameter signature default limit command line cli",
  "docs/circuits": "circuit ablation faithfulness necessary sufficient",
  "docs/development": "contribute develop test lint build notebook nbdev",
  "docs/explorer": "explorer widget interactive gui jupyter colab",
  "docs/figures": "figure export matplotlib pdf png svg font colour size",
  "docs/file-format": "file format open json safetensors version provenance",
  "docs/flow": "flow activation patching causal tracing",
  "docs/guide": "guide choose overview glossary layer",
  "docs/heads": "attention head induction logit lens analogy ablation",
  "docs/hierarchy": "hierarchy taxonomy cluster dendrogram category",
  "docs/methods": "custom method score threshold tau",
  "docs/models": "load local model folder checkpoint huggingface lora adapter gpu memory quantised chat hook supported",
  "docs/performance": "performance speed slow fast memory benchmark",
  "docs/reports": "export latex table report html cite bibtex paper",
  "docs/series": "training checkpoint step",
  "docs/steering": "steer direction vector generate",
  "docs/studies": "study dataset csv batch resume statistics",
  "docs/suggestions": "suggest pair automatic llm",
  "docs/trust": "verdict robust stability confidence interval compare",
  "nbs/tutorials/extending": "custom method extend plugin",
};

// The words of one line stand for each other.
const SYNONYMS = [
  "custom own customise customize",
  "export save write",
  "install installation setup",
  "package library",
  "local offline disk",
  "latex tex",
  "figure plot chart picture",
  "gpu cuda",
  "colour color",
  "quantised quantized quantisation quantization",
];

const FILLERS = new Set("a an and can do does for how i in is it my of on the to use what with".split(" "));

const wordsOf = (text = "") => text.toLowerCase().replace(/\bset up\b/g, "setup").match(/[\p{L}\p{N}]+/gu) ?? [];
const stem = (word) => (word.length > 4 ? word.replace(/(ing|ed|ies|es|s|e|y)$/, "") : word.replace(/[es]$/, "")) || word;
const count = (words, starts) => words.filter((word) => starts.some((start) => word.startsWith(start))).length;

/** For each word of the query that matters: its stem, and then those of its synonyms. */
function termsOf(query) {
  const words = wordsOf(query);
  const telling = words.filter((word) => !FILLERS.has(word));
  const groups = SYNONYMS.map((line) => wordsOf(line).map(stem));
  return (telling.length ? telling : words).map((word) => {
    const start = stem(word);
    return [start, ...(groups.find((group) => group.includes(start)) ?? [])];
  });
}

/** Keywords count most, then titles and headings, then frequent words. In the text, a synonym counts half. */
function scoreOf({ keywords, page, heading, text }, term) {
  const often = (count(text, term) + count(text, term.slice(0, 1))) / 2;
  const inKeywords = count(keywords, term) ? 5 : 0;
  const inTitle = count(page, term) ? (heading.length ? 2 : 3) : 0;
  const inHeading = count(heading, term) ? 2.5 : 0;
  return inKeywords + inTitle + inHeading + (2 * often) / (often + 1 + text.length / 200);
}

window.Fuse = class {
  entries = [];

  add(item) {
    const keywords = wordsOf(KEYWORDS[item.href?.replace(/\.html.*/, "")]);
    const page = wordsOf(`${item.title} ${item.crumbs?.at(-1) ?? ""}`);
    this.entries.push({ item, keywords, page, heading: wordsOf(item.section), text: wordsOf(item.text) });
  }

  /** The entries that have every word, or else those that have the most. Close words and a name_in_code count extra. */
  search(query, { limit = 20 } = {}) {
    const terms = termsOf(query);
    const scored = this.entries.map((entry) => {
      const scores = terms.map((term) => scoreOf(entry, term)).filter(Boolean);
      const near = (_, at) => terms.every((term) => count(entry.text.slice(at, at + terms.length + 2), term));
      const close = scores.length === terms.length && entry.text.some(near);
      const named = query.includes("_") && entry.item.text.includes(query.trim());
      const bonus = (close ? 2 : 0) + (named ? 20 : 0);
      return { item: entry.item, found: scores.length, score: scores.reduce((a, b) => a + b, bonus) };
    });
    const most = Math.max(1, ...scored.map(({ found }) => found));
    return scored.filter(({ found }) => found === most).sort((a, b) => b.score - a.score).slice(0, limit);
  }
};
