// The URL holds all state, as `#NAME/TARGET/FAILURE?view=&q=&target=&suite=&status=&page=`.
// NAME is a rule, an operator, or both with a space between them.
const FILTER_NAMES = ["q", "target", "suite", "status"];
const QUERY_NAMES = ["view", ...FILTER_NAMES, "page"];

function decodeSegment(segment) {
  try {
    return decodeURIComponent(segment);
  } catch {
    return segment; // a truncated link, which is then reported as stale
  }
}

function readRoute() {
  const [, path, query] = location.hash.match(/^#?([^?]*)\??(.*)$/s);
  const parameters = new URLSearchParams(query);
  const route = { selection: path ? path.split("/").map(decodeSegment) : [] };
  for (const name of QUERY_NAMES) route[name] = parameters.get(name) ?? "";
  return route;
}

function formatQuery(route) {
  const entries = QUERY_NAMES.filter((name) => route[name]).map((name) => [name, route[name]]);
  return new URLSearchParams(entries).toString();
}

function formatRoute(route) {
  const encodeSegment = (segment) => encodeURIComponent(segment).replaceAll("%3A", ":");
  const path = route.selection.map(encodeSegment).join("/");
  const query = formatQuery(route);
  // An empty fragment would scroll to the top.
  return `#${path}${query || !path ? "?" : ""}${query}`;
}

let currentRoute = readRoute();

const linkToSelection = (...selection) => formatRoute({ ...currentRoute, selection });
const linkToResult = (result) => linkToSelection(getTitle(result), result.target.name);
const linkToFailure = ({ result, digest }) =>
  linkToSelection(getTitle(result), result.target.name, digest);
const linkToView = (changes) =>
  formatRoute({ ...currentRoute, selection: [], page: "", ...changes });
