// The pages, and who is shown each. That is a courtesy: the gateway decides every call for itself.
//
// A page is a function from `{ me, params, signal }` to its content; the signal fires when the user leaves.
// One that is `kept` is built once, so that its work goes on meanwhile.

import { accountPage } from "./pages/account.js";
import { apiKeysPage } from "./pages/api-keys.js";
import { auditPage } from "./pages/audit.js";
import { graphPage } from "./pages/graph.js";
import { gridPage } from "./pages/grid.js";
import { jobsPage } from "./pages/jobs.js";
import { keysPage } from "./pages/keys.js";
import { rolesPage, usersPage } from "./pages/people.js";
import { previewPage } from "./pages/preview.js";
import { queryPage } from "./pages/query.js";
import { sourcesPage } from "./pages/sources.js";
import { tablesPage } from "./pages/tables.js";
import { uploadPage } from "./pages/upload.js";
import { xacmlPage } from "./pages/xacml.js";

const everyone = () => true;
const administrators = (me) => me.is_administrator;
const creators = (me) => me.is_administrator || me.may_create;
const auditors = (me) => me.is_administrator || me.may_audit;

export const ROUTES = [
  {
    group: "Query",
    path: "query",
    title: "SQL",
    icon: "prompt",
    page: queryPage,
    shownTo: everyone,
    kept: true,
    lede: "Each column comes back as your policy allows: clear, masked or as a token.",
  },
  {
    group: "Protect",
    path: "upload",
    title: "Upload a file",
    icon: "upload",
    page: uploadPage,
    shownTo: creators,
    kept: true,
    lede: "Hand in a file, and its sensitive columns are exchanged for tokens.",
  },
  {
    group: "Protect",
    path: "tables",
    title: "Tables and views",
    icon: "table",
    page: tablesPage,
    shownTo: creators,
    lede: "Share a table, or make a view of part of it.",
  },
  {
    group: "Protect",
    path: "xacml",
    title: "XACML policies",
    icon: "page",
    page: xacmlPage,
    shownTo: administrators,
    lede: "A Permit counts as a grant on all rows, and reveals nothing. A Deny beats every grant.",
  },
  {
    group: "Access",
    path: "grid",
    title: "Who sees what",
    icon: "grid",
    page: gridPage,
    shownTo: administrators,
    lede: "What each role sees of each column. Choose a cell to change it.",
  },
  {
    group: "Access",
    path: "preview",
    title: "Preview as a user",
    icon: "clear",
    page: previewPage,
    shownTo: administrators,
    lede: "A table through someone else's eyes, and never more than your own may see.",
  },
  {
    group: "Access",
    path: "graph",
    title: "Entitlement graph",
    icon: "graph",
    page: graphPage,
    shownTo: administrators,
    lede: "Users hold roles, and roles hold grants. Choose anything to trace its paths.",
  },
  {
    group: "Access",
    path: "users",
    title: "Users",
    icon: "user",
    page: usersPage,
    shownTo: administrators,
    lede: "A new user may do nothing until they get a role or a grant.",
  },
  {
    group: "Access",
    path: "roles",
    title: "Roles",
    icon: "users",
    page: rolesPage,
    shownTo: administrators,
    lede: "A role is a set of grants, and can hold other roles.",
  },
  {
    group: "Access",
    path: "api-keys",
    title: "API keys",
    icon: "plug",
    page: apiKeysPage,
    shownTo: administrators,
    lede: "A key lets a program act as one user.",
  },
  {
    group: "Access",
    path: "account",
    title: "My access",
    icon: "token",
    page: accountPage,
    shownTo: everyone,
    lede: "What has been granted to you, directly or through your roles.",
  },
  {
    group: "Operations",
    path: "jobs",
    title: "Queues and jobs",
    icon: "queue",
    page: jobsPage,
    shownTo: everyone,
    lede: "What is running or waiting on this gateway.",
  },
  {
    group: "Operations",
    path: "audit",
    title: "Audit log",
    icon: "chart",
    page: auditPage,
    shownTo: auditors,
    lede: "Every login, statement, reveal and change. No record holds a value.",
  },
  {
    group: "Operations",
    path: "keys",
    title: "Key ages",
    icon: "key",
    page: keysPage,
    shownTo: administrators,
    lede: "The versions in the keyring. The keys themselves are never shown.",
  },
  {
    group: "Operations",
    path: "sources",
    title: "Directory sync",
    icon: "sync",
    page: sourcesPage,
    shownTo: administrators,
    lede: "Sources keep users and roles as your directory has them.",
  },
];
