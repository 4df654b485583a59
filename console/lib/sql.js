// Writing SQL safely, and reading just enough of it to colour it and to know what a script would do.

const PIECES = new RegExp(
  [
    /(?<comment>--.*|\/\*[^]*?(?:\*\/|$))/,
    /(?<text>[eE]'(?:[^'\\]|\\[^])*'?|'[^']*'?|\$(?<tag>[a-zA-Z_]*)\$[^]*?(?:\$\k<tag>\$|$))/,
    /(?<name>"[^"]*"?|`[^`]*`?)/,
    /(?<number>\d[\d.]*)/,
    /(?<word>[\p{L}_][\p{L}\d_]*)/u,
    /(?<space>\s+)/,
    /(?<sign>[^])/,
  ]
    .map((piece) => piece.source)
    .join("|"),
  "gu",
);

const KEYWORDS = new Set(
  `access add admin all alter analyze and any array as asc between by case cast check cluster column constraint create
  cross current_date current_time current_timestamp current_user delete deny desc describe distinct distribute drop
  element else end except exclude exists explain false fetch for foreign from full grant group having if ilike in
  inner insert intersect interval into is join key lateral left like limit lookup masked materialized merge minus
  natural not null offset on or order outer over partition primary protected queue replace resource returning reveal
  revoke right role select session_user set show sort struct table then to tokenize top trim true union unique unnest
  until update user using values view when where window with`.split(/\s+/),
);

const READS = ["select", "with", "values", "from", "show", "describe", "desc", "explain"];

export function quoteName(name) {
  return `"${name.replaceAll('"', '""')}"`;
}

export function quoteText(text) {
  return `'${text.replaceAll("'", "''")}'`;
}

/** Without quotes where none are needed, for SQL that people read. */
export function spell(name) {
  return /^[a-z_][a-z0-9_]*$/.test(name) && !KEYWORDS.has(name) ? name : quoteName(name);
}

/** The text in pieces, each with its `kind`: a group of `PIECES`, or `keyword`. */
export function lex(sql) {
  return [...sql.matchAll(PIECES)].map(({ 0: text, groups }) => {
    const kind = Object.keys(groups).find((name) => groups[name] !== undefined);
    return { text, kind: kind === "word" && KEYWORDS.has(text.toLowerCase()) ? "keyword" : kind };
  });
}

export function isOneStatement(sql) {
  return statements(sql).length <= 1;
}

/** Whether running it a second time changes nothing. */
export function onlyReads(sql) {
  const writes = (words) => words[0] === "with" && words.some((word) => /^(insert|update|delete|merge)$/.test(word));
  return statements(sql).every((words) => (READS.includes(words[0]) && !writes(words)) || words[0] === "set");
}

/** What the script would destroy, as in `DROP TABLE` or `DELETE without WHERE`. */
export function dangers(sql) {
  const danger = (words) => {
    const [first, second] = words.slice(0, 2).map((word) => word.toUpperCase());
    if (first === "DROP" || second === "OVERWRITE") return [`${first} ${second ?? ""}`];
    if (first === "ALTER" && second === "TABLE" && words.includes("drop")) return ["DROP COLUMN"];
    return ["DELETE", "UPDATE"].includes(first) && !words.includes("where") ? [`${first} without WHERE`] : [];
  };
  return [...new Set(statements(sql).flatMap(danger))];
}

/** The bare words of each statement, in small letters, without those in parentheses. */
function statements(sql) {
  const all = [[]];
  let depth = 0;
  for (const { kind, text } of lex(sql)) {
    if (text === ";") all.push([]);
    else if (text === "(" || text === ")") depth += text === "(" ? 1 : -1;
    else if (depth <= 0 && (kind === "word" || kind === "keyword")) all.at(-1).push(text.toLowerCase());
  }
  return all.filter((words) => words.length);
}
