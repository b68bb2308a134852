// The two tables: operators by rules, and rules by targets.
const ARROW_STEPS = { ArrowLeft: [0, -1], ArrowRight: [0, 1], ArrowUp: [-1, 0], ArrowDown: [1, 0] };

// Describes `result` by its new failures among `failures`, or else by its known ones.
function describeResult(result, failures = result.failures) {
  const newFailures = failures.filter((failure) => !failure.isKnown);
  const counted = newFailures.length ? newFailures : failures;
  const cases = result.caseCount ? formatCount(result.caseCount, "case") : "";
  if (!counted.length || !STATES_WITH_FAILURES.includes(result.state.id)) {
    const { id, label, symbol } = result.state;
    return { stateId: id, symbol, label, cases };
  }
  const failingCount = sumBy(result.failures, (failure) => failure.caseCount);
  return {
    stateId: getFailureState(counted[0]),
    symbol: formatNumber(counted.length),
    label: formatCount(counted.length, newFailures.length ? "new failure" : "known failure"),
    // A failure also counts the cases that a baseline or another rule has supplied.
    cases:
      failingCount <= result.caseCount
        ? `${formatNumber(failingCount)} of ${cases} failed`
        : `${formatCount(failingCount, "case")} failed`,
  };
}

function renderCell(result, matches, columnName) {
  if (!result) return createElement("td", { class: "empty" });
  const isMatch = matches.resultSet.has(result);
  const failures = result.failures.filter((failure) => !isMatch || matches.failures.has(failure));
  const { stateId, symbol, label, cases } = describeResult(result, failures);
  const details = [label, cases, result.reason].filter(Boolean).join(", ");
  const title = `${getTitle(result)} on ${result.target.name}: ${details}`;
  const attributes = { href: linkToResult(result), title, "aria-label": title, tabindex: -1 };
  const content = result.subject ? symbol : [createElement("b", {}, label), createSmall(cases)];
  return createElement(
    "td",
    { class: `${stateId}${isMatch ? "" : " filtered"}` },
    createElement("a", { ...attributes, "data-column": columnName }, content),
  );
}

function renderMatrix(name, headers, page, getHeading, renderRow) {
  const totals = Map.groupBy(page.allItems, ({ state }) => state);
  const renderGroup = (state, rankings) =>
    createElement(
      "tbody",
      {},
      createElement(
        "tr",
        { class: `group ${state.id}` },
        createElement(
          "th",
          { colspan: headers.length, scope: "rowgroup" },
          getHeading(state),
          createSmall(formatCount(totals.get(state).length, name)),
        ),
      ),
      rankings.map(({ row }) => createElement("tr", {}, renderRow(row))),
    );
  const table = createElement(
    "table",
    { class: `matrix panel ${name}s`, role: "grid", "aria-label": `Results of each ${name}` },
    createElement("thead", {}, createElement("tr", {}, headers)),
    renderGroups(page.items, ({ state }) => state, renderGroup),
  );
  table.querySelector("tbody a").tabIndex = 0;
  table.addEventListener("keydown", moveFocus);
  table.addEventListener("focusin", ({ target }) => {
    for (const link of queryAll('a[tabindex="0"]', table)) link.tabIndex = -1;
    target.tabIndex = 0;
  });
  return table;
}

const createHeader = (className, ...children) =>
  createElement("th", { scope: "col", class: className }, children);
const createGridLink = (href, ...children) => createElement("a", { href, tabindex: -1 }, children);
const createRowHeader = (...children) => createElement("th", { scope: "row" }, children);

function renderOperatorMatrix(page, matches) {
  // A rule that applies to no operator has no column, unless the filters ask for such results.
  const results = matches.results.filter((result) => result.subject);
  const isChecked = ({ state }) => state.id !== "unsupported" && state.id !== "not-run";
  const checkedResults = results.filter(isChecked);
  const shownResults = checkedResults.length ? checkedResults : results;
  const rules = [...new Set(shownResults.map(({ rule }) => rule))];
  const isValidation = (rule) => rule.id === "ops.validation";
  rules.sort((a, b) => isValidation(a) - isValidation(b) || a.index - b.index);
  const getShortName = (rule) => rule.id.replace(/^ops\./, "");
  const hasSeveralTargets = report.targets.filter(({ operators }) => operators.size).length > 1;
  const headers = [
    createHeader("name", "Operator"),
    ...rules.map((rule) =>
      createHeader("rule", createGridLink(linkToSelection(rule.id), getShortName(rule))),
    ),
    ...["Cases", "Discarded", "Constraints"].map((label) => createHeader("number", label)),
  ];
  const renderRow = ({ name, results: rowResults }) => {
    const targetName = rowResults[0].target.name;
    const nameStart = name.lastIndexOf(":") + 1;
    const counts = [
      ({ caseCount }) => caseCount,
      countDiscards,
      ({ constraints }) => constraints.length / 2,
    ];
    return [
      createRowHeader(
        createGridLink(
          linkToSelection(name, targetName),
          createElement(
            "code",
            {},
            createElement("span", {}, name.slice(0, nameStart)),
            name.slice(nameStart),
          ),
        ),
        hasSeveralTargets && createSmall(targetName),
      ),
      rules.map((rule) =>
        renderCell(
          rowResults.find((result) => result.rule === rule),
          matches,
          getShortName(rule),
        ),
      ),
      counts.map((getCount) =>
        createElement("td", { class: "number" }, formatNumber(sumBy(rowResults, getCount))),
      ),
    ];
  };
  const getHeading = ({ id, heading }) => (id === "failed" ? "Faults on valid calls" : heading);
  return renderMatrix("operator", headers, page, getHeading, renderRow);
}

function renderRuleMatrix(page, matches) {
  const matchingTargets = new Set(
    matches.results.filter(({ subject }) => !subject).map(({ target }) => target),
  );
  const targets = report.targets.filter((target) => matchingTargets.has(target));
  const headers = [
    createHeader("name", "Rule"),
    ...targets.map(({ name }) => createHeader("target", name)),
  ];
  const renderRow = ({ name, results }) => [
    createRowHeader(
      createGridLink(linkToSelection(name), createCode(name)),
      createSmall(renderCodeSpans(results[0].rule.statement)),
    ),
    targets.map((target) =>
      renderCell(
        results.find((result) => result.target === target),
        matches,
        target.name,
      ),
    ),
  ];
  return renderMatrix("rule", headers, page, ({ heading }) => heading, renderRow);
}

// A table is one tab stop. The arrow keys, Home and End move between its links.
function moveFocus(event) {
  if (event.altKey || event.ctrlKey || event.metaKey) return;
  if (!(event.key in ARROW_STEPS || event.key === "Home" || event.key === "End")) return;
  const listLinks = (row) => queryAll("a", row).filter((link) => link.checkVisibility());
  const rows = [...event.currentTarget.rows].filter((row) => listLinks(row).length);
  const cell = event.target.closest("th, td");
  const links = listLinks(cell.parentElement);
  const [rowStep, columnStep] = ARROW_STEPS[event.key] ?? [0, 0];
  let next = columnStep
    ? links[links.indexOf(event.target) + columnStep]
    : links.at(event.key === "End" ? -1 : 0);
  if (rowStep) {
    const row = rows[rows.indexOf(cell.parentElement) + rowStep];
    next = row && (listLinks(row.cells[cell.cellIndex])[0] ?? listLinks(row)[0]);
  }
  next?.focus();
  event.preventDefault();
}
