// Lint settings for all the JavaScript and TypeScript in the repository. scripts/check-sdks installs the packages.

import { createRequire } from "node:module";

const require = createRequire(new URL("target/tools/lint/", import.meta.url));
const globals = require("globals");

const DASHBOARD = "host/src/api/dashboard/*.js";

export default [
  { ignores: ["**/target/"] },
  require("@eslint/js").configs.recommended,
  ...require("typescript-eslint").configs.recommended,
  { rules: { eqeqeq: ["error", "smart"], "prefer-const": "error" } },
  { ignores: [DASHBOARD], languageOptions: { globals: globals.nodeBuiltin } },
  { files: [DASHBOARD], languageOptions: { globals: globals.browser } },
];
