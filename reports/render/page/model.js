// The results of the report, and their filtering and ranking.
const STATUS_FILTERS = {
  failing: { label: "Fails the run", matchesResult: ({ state }) => state.isFailing },
  new: { label: "New failures", matchesFailure: ({ isKnown }) => !isKnown },
  "new-valid": {
    label: "New, on valid calls",
    needsOperators: true,
    matchesFailure: (failure) => !failure.isKnown && !failure.isInvalid,
  },
  "new-invalid": {
    label: "New, on invalid calls",
    needsOperators: true,
    matchesFailure: (failure) => !failure.isKnown && failure.isInvalid,
  },
  known: { label: "Known failures", matchesFailure: ({ isKnown }) => isKnown },
};
const STATES_WITH_FAILURES = ["failed", "invalid", "known"];
const NO_ITEMS = Object.freeze([]);
const report = {};

function loadReport() {
  const { states, targets, rules, strings, results } = JSON.parse(getElement("index").textContent);
  states.forEach((state, rank) => {
    state.rank = rank;
    if (!STATES_WITH_FAILURES.includes(state.id)) {
      const matchesResult = (result) => result.state === state;
      STATUS_FILTERS[state.id] = { label: state.heading, matchesResult };
    }
  });
  rules.forEach((rule, index) => Object.assign(rule, { index, suite: rule.id.split(".")[0] }));
  for (const target of targets) target.operators = new Map();
  Object.assign(report, { states, targets, rules, strings, failures: [] });
  Object.assign(report, { operatorRows: [], ruleRows: new Map() });
  report.results = results.map(loadResult);
  for (const row of report.operatorRows) row.results.sort((a, b) => a.rule.index - b.rule.index);
}

function loadResult(entry) {
  const result = {
    target: report.targets[entry[0]],
    rule: report.rules[entry[1]],
    subject: report.strings[entry[2]],
    state: report.states[entry[3]],
    reason: report.strings[entry[4]],
    caseCount: entry[5] ?? 0,
    seconds: entry[6] ?? 0,
    reached: entry[7] ?? NO_ITEMS,
    discarded: entry[8] ?? NO_ITEMS,
    failures: entry[9] ?? NO_ITEMS,
    constraints: entry[10] ?? NO_ITEMS,
    mendedCount: entry[11] ?? 0,
    row: null,
  };
  const { target, rule, subject } = result;
  const [rows, name] = subject ? [target.operators, subject] : [report.ruleRows, rule.id];
  if (!rows.has(name)) {
    rows.set(name, { name, results: [] });
    if (subject) report.operatorRows.push(rows.get(name));
  }
  result.row = rows.get(name);
  result.row.results.push(result);
  for (const failure of result.failures) {
    const isInvalid = rule.id === "ops.validation";
    Object.assign(failure, { result, isInvalid, cardIndex: report.failures.length });
    report.failures.push(failure);
  }
  return result;
}

const getTitle = ({ rule, subject }) => (subject ? `${rule.id} ${subject}` : rule.id);

// Decodes a list that alternates between the index of a string and a number.
function readPairs(items) {
  const pairs = [];
  for (let index = 0; index < items.length; index += 2) {
    pairs.push([report.strings[items[index]], items[index + 1]]);
  }
  return pairs;
}

const countDiscards = ({ discarded }) => sumBy(readPairs(discarded), ([, count]) => count);
const getFailureState = ({ isKnown, isInvalid }) =>
  isKnown ? "known" : isInvalid ? "invalid" : "failed";

function memoize(compute) {
  const cache = new Map();
  return (key) => {
    if (!cache.has(key)) cache.set(key, compute(key));
    return cache.get(key);
  };
}

// A word is looked up in names and failures. Statements and reasons are the same for every
// operator, so they are searched only for a quoted phrase, or for a word that is in no name.
function compileTerm(text, isQuoted) {
  const escaped = text.replace(/[.*+?^${}()|[\]\\]/g, "\\$&");
  const substring = new RegExp(escaped, "i");
  const isGlob = !isQuoted && /[*?]/.test(text);
  const glob = escaped.replace(/(\\\*)+/g, ".*").replaceAll("\\?", ".");
  const namePattern = isGlob ? new RegExp(`(^|:|^ops\\.)${glob}$`, "i") : substring;
  const rulePattern = isGlob ? namePattern : new RegExp(`(?<![a-z])${escaped}`, "i");
  const matchesName = memoize((name) => name !== "" && namePattern.test(name));
  const matchesRule = memoize((rule) => rulePattern.test(rule.id));
  const matchesText = memoize((prose) => substring.test(prose));
  const hasMatchingName = ({ target, rule, subject }) =>
    matchesName(target.name) || matchesRule(rule) || matchesName(subject);
  const searchesProse = isQuoted || !report.results.some(hasMatchingName);
  const hasMatchingProse = ({ rule, reason, discarded }) =>
    matchesText(rule.statement) ||
    matchesText(reason) ||
    readPairs(discarded).some(([discardReason]) => matchesText(discardReason));
  return {
    matchesResult: (result) =>
      hasMatchingName(result) || (searchesProse && hasMatchingProse(result)),
    matchesFailure: ({ input, expected, actual, cause, otherText }) =>
      [input, expected, actual, cause, otherText].some((failureText) =>
        substring.test(failureText),
      ),
  };
}

function compileSearch(query) {
  const matches = [...query.matchAll(/"([^"]+)"?|[^\s"]+/g)];
  return matches.map(([word, phrase]) => compileTerm(phrase ?? word, Boolean(phrase)));
}

const quotePhrase = (text) =>
  text
    .split(/["\n]/)
    .filter((part) => part.trim())
    .map((part) => `"${part}"`)
    .join(" ");

// Returns the results and the failures that pass the filters of `route`.
function applyFilters(route) {
  const terms = compileSearch(route.q);
  const isKnownStatus = Object.hasOwn(STATUS_FILTERS, route.status);
  const status = isKnownStatus
    ? STATUS_FILTERS[route.status]
    : { matchesResult: () => !route.status };
  const matches = { results: [], failures: new Set() };
  for (const result of report.results) {
    if (route.target && result.target.name !== route.target) continue;
    if (route.suite && result.rule.suite !== route.suite) continue;
    if (status.matchesResult && !status.matchesResult(result)) continue;
    const remainingTerms = terms.length
      ? terms.filter((term) => !term.matchesResult(result))
      : terms;
    let isMatch = !remainingTerms.length && !status.matchesFailure;
    for (const failure of result.failures) {
      if (route.status === "failing" && failure.isKnown) continue;
      if (status.matchesFailure && !status.matchesFailure(failure)) continue;
      if (!remainingTerms.every((term) => term.matchesFailure(failure))) continue;
      matches.failures.add(failure);
      isMatch = true;
    }
    if (isMatch) matches.results.push(result);
  }
  return matches;
}

// Returns the rows that have any of `results`, worst first. Only `targetName` counts, if it is set.
function rankRows(results, targetName) {
  const rankings = [...new Set(results.map((result) => result.row))].map((row) => {
    const ranking = { row, state: report.states.at(-1), weights: [0, 0, 0, 0, 0] };
    for (const { target, state, failures } of row.results) {
      if (targetName && target.name !== targetName) continue;
      if (state.rank < ranking.state.rank) ranking.state = state;
      for (const { isKnown, isInvalid, kind } of failures) {
        ranking.weights[isKnown ? 3 + isInvalid : 2 * isInvalid] += 1;
        ranking.weights[1] += !isKnown && !isInvalid && kind !== "wrong";
      }
    }
    return ranking;
  });
  const compareWeights = (a, b) =>
    a.weights.reduce((order, weight, index) => order || b.weights[index] - weight, 0);
  return rankings.sort((a, b) => a.state.rank - b.state.rank || compareWeights(a, b));
}

// New failures on valid calls come first, and within each group those of the worst rows.
function rankFailures(failures, rankings) {
  const rowRanks = new Map(rankings.map(({ row }, rank) => [row, rank]));
  const getGroup = ({ isKnown, isInvalid }) => 2 * isKnown + isInvalid;
  const getRowRank = ({ result }) => rowRanks.get(result.row);
  return [...failures].sort((a, b) => getGroup(a) - getGroup(b) || getRowRank(a) - getRowRank(b));
}
