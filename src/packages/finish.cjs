// The last step of a node_modules build, run in a sandbox. What it adds only explains; the mounts enforce.
const fs = require("fs");
const [name, folder] = process.argv.slice(2);
const advice = `add the package to its package.json, and run \`qharden env create ${name} --force\``;

function replace(path, text) {
  fs.rmSync(path, { force: true, recursive: true });
  fs.writeFileSync(path, text, { mode: 0o755, flag: "wx" });
}

function explainMissingModules(name, advice) {
  process.on("uncaughtExceptionMonitor", (error) => {
    const missing = /MODULE_NOT_FOUND$/.test(error?.code) && /'([^./][^']*)'/.exec(error.message);
    if (missing) {
      const line = `qharden: the environment \`${name}\` has no module ${JSON.stringify(missing[1])}; ${advice}\n`;
      require("fs").writeSync(2, line);
    }
  });
}

fs.mkdirSync(`${folder}/node_modules`, { recursive: true });
fs.rmSync(`${folder}/bin`, { force: true, recursive: true });
fs.mkdirSync(`${folder}/bin`);
replace(`${folder}/qharden.cjs`, `(${explainMissingModules})(...${JSON.stringify([name, advice])});\n`);
const refusal = `qharden: the policy allows only the approved packages of the environment \`${name}\`; ${advice}`;
for (const program of ["npm", "npx"]) {
  const usual = `PATH=\${PATH#*:} npm_config_offline=true exec ${program} "$@"`;
  const installs = "install|i|in|add|ci|update|up|upgrade|uninstall|remove|rm";
  replace(
    `${folder}/bin/${program}`,
    `#!/bin/sh\nfor word; do case $word in ${installs}) echo '${refusal}' >&2; exit 1;; esac; done\n${usual}\n`,
  );
}

const lock = `${folder}/node_modules/.package-lock.json`;
const { packages } = fs.existsSync(lock) ? JSON.parse(fs.readFileSync(lock)) : { packages: {} };
for (const [path, { version }] of Object.entries(packages)) {
  console.log(`${path.split("node_modules/").pop()}@${version}`);
}
