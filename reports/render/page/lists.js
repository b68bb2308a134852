// The list of failures, and the list of what was not checked.
const MAX_LISTED_NAMES = 6;
const KIND_LABELS = { wrong: "got", crash: "crash", hang: "hang" };
const PARTIAL = {
  id: "partial",
  heading: "Partly checked",
  description: "restricted, or stopped early",
};
const DISCARDED = {
  id: "discarded",
  heading: "Discarded cases",
  description: "generated, but not checked",
};

const createBadge = (stateId, label) => createElement("span", { class: `badge ${stateId}` }, label);

function renderSection(stateId, heading, detail, items) {
  return createElement(
    "section",
    { class: "panel list" },
    createElement("h2", { class: `group ${stateId}` }, heading, createSmall(detail)),
    createElement(
      "ul",
      {},
      items.map((item) => createElement("li", {}, item)),
    ),
  );
}

function getFailureHeading({ isKnown, isInvalid, result }) {
  const calls = isInvalid ? " on invalid calls (missing validation)" : " on valid calls";
  return `${isKnown ? "Known" : "New"} failures${result.subject ? calls : ""}`;
}

function renderFailureList(page) {
  const totals = Map.groupBy(page.allItems, getFailureHeading);
  const renderFailure = (failure) => {
    const { subject, rule, target } = failure.result;
    const { kind, input, expected, actual } = failure;
    const outcome = kind === "wrong" ? `${actual} · expected ${expected}` : actual;
    return createElement(
      "a",
      { href: linkToFailure(failure), class: `failure ${getFailureState(failure)}` },
      createElement(
        "span",
        {},
        createCode(subject || rule.id),
        createSmall(subject && `${rule.id} `, `on ${target.name}`),
      ),
      createElement(
        "span",
        {},
        createElement(
          "samp",
          {},
          input.startsWith(`${subject}(`) ? input.slice(subject.length) : input,
        ),
        createSmall(
          createElement("b", {}, KIND_LABELS[kind]),
          " ",
          subject ? renderCodeSpans(outcome) : outcome,
        ),
      ),
    );
  };
  return renderGroups(page.items, getFailureHeading, (heading, failures) => {
    const total = formatCount(totals.get(heading).length, "failure");
    return renderSection(getFailureState(failures[0]), heading, total, failures.map(renderFailure));
  });
}

// Groups the `results` that checked nothing or too little, and discarded cases, by their reasons.
function collectOmissions(results) {
  const omissions = [];
  const getOmission = memoize((state) =>
    memoize((target) =>
      memoize((reason) => {
        omissions.push({ state, target, reason, results: [], count: 0 });
        return omissions.at(-1);
      }),
    ),
  );
  const addOmission = (state, result, reason, count) => {
    const omission = getOmission(state)(result.target)(reason);
    omission.results.push(result);
    omission.count += count;
  };
  for (const result of results) {
    if (result.state.id !== "passed" && !STATES_WITH_FAILURES.includes(result.state.id)) {
      addOmission(result.state, result, result.reason, 1);
    } else if (result.reason) {
      addOmission(PARTIAL, result, result.reason, 1);
    }
    for (const [reason, count] of readPairs(result.discarded))
      addOmission(DISCARDED, result, reason, count);
  }
  const statesByFailing = Map.groupBy(report.states, ({ isFailing }) => isFailing);
  const order = [...statesByFailing.get(true), PARTIAL, ...statesByFailing.get(false), DISCARDED];
  const getRank = ({ state }) => order.indexOf(state);
  return omissions.sort((a, b) => getRank(a) - getRank(b) || b.count - a.count);
}

function renderOmission({ state, target, reason, results, count }) {
  const rules = [...new Set(results.map(({ rule }) => rule))];
  const rows = [...Map.groupBy(results, ({ row }) => row).values()];
  const hasOperators = Boolean(results[0].subject);
  const extent = [
    state === DISCARDED && formatCount(count, "case"),
    formatCount(rows.length, hasOperators ? "operator" : "rule"),
  ];
  const links = rows.slice(0, MAX_LISTED_NAMES).map(([result, ...others]) => {
    const href = others.length
      ? linkToSelection(result.subject, target.name)
      : linkToResult(result);
    return createLink(href, createCode(result.row.name));
  });
  const filters = {
    view: hasOperators ? "operators" : "rules",
    target: target.name,
    q: quotePhrase(reason),
  };
  if (report.states.includes(state)) filters.status = state.id;
  if (rows.length > links.length)
    links.push(
      createLink(linkToView(filters), "and ", formatNumber(rows.length - links.length), " more"),
    );
  const ruleNames =
    rules.length > MAX_LISTED_NAMES
      ? formatCount(rules.length, "rule")
      : rules.map(({ id }) => id).join(", ");
  return createElement(
    "div",
    { class: "omission" },
    createElement(
      "span",
      {},
      createElement("b", {}, extent.filter(Boolean).join(" of ")),
      createSmall(hasOperators && `${ruleNames} `, `on ${target.name}`),
    ),
    createElement(
      "span",
      {},
      createElement("p", {}, renderCodeSpans(reason || state.description)),
      createSmall(joinNodes(links)),
    ),
  );
}

function renderOmissionList(page) {
  return renderGroups(
    page.items,
    ({ state }) => state,
    (state, omissions) => {
      const detail = `${state.description}${state.isFailing ? "; the run does not pass" : ""}`;
      return renderSection(state.id, state.heading, detail, omissions.map(renderOmission));
    },
  );
}
