// Prints the settings that `npm install` would have in a folder, as JSON for client.rs. `npm config list` hides tokens.
// It runs on the host, and loads npm's configuration without starting a command.
const [npmFolder, folder] = process.argv.splice(1, 2, "npm");

async function answer() {
  const Npm = require(`${npmFolder}/lib/npm.js`);
  process.chdir(folder);
  const { config } = typeof Npm === "function" ? new Npm() : Npm;
  // npm would look further up for a file that is not named package.json.
  config.localPrefix = folder;
  await config.load();

  // From the weakest place to the strongest.
  const found = new Map();
  for (const [where, { data, raw, source }] of config.data) {
    for (const name of where === "default" ? [] : Object.keys(data).sort().reverse()) {
      const place = where === "env" ? "an npm_config_* variable" : source;
      found.delete(name);
      // npm keeps a value as written under its name as written, which can hold a variable too.
      const has_variable = !Object.hasOwn(raw ?? {}, name) || String(raw[name]).includes("${");
      found.set(name, { where, place, has_variable });
    }
  }
  // This removes each value that npm ignores as invalid.
  config.validate();
  const isValid = (name) => config.find(name) === found.get(name).where;
  // Either sets the date before which a version must have been published, and the stronger place wins.
  const dates = [...found.keys()].filter((name) => ["before", "min-release-age"].includes(name) && isValid(name));
  dates.slice(0, -1).forEach((name) => found.delete(name));
  if (found.get("allow-scripts")?.where === "env") {
    return { failed: "npm takes `allow-scripts` from no variable; move it to .npmrc" };
  }

  const settings = [];
  for (const [name, { place, has_variable }] of found) {
    const is_valid = isValid(name);
    const value = config.get(name) ?? null;
    // The default of `omit` follows NODE_ENV, which a build does not get.
    const usual = name === "omit" ? [] : config.defaults[name];
    if (!is_valid || JSON.stringify(value) !== JSON.stringify(usual)) {
      const is_known = name in config.types || /^(\/\/|@.*:registry$)/.test(name);
      settings.push({ name, value, place, is_known, is_invalid: !is_valid, has_variable });
    }
  }
  if (!found.has("omit") && config.get("omit").length > 0) {
    settings.push({ name: "omit", value: config.get("omit"), place: "the variable NODE_ENV", is_known: true });
  }
  return { answered: { settings, root: config.localPrefix } };
}

// npm's own words may quote a password.
const failure = ({ code, name }) => ({ failed: `npm fails with ${code ?? name}; \`npm ls\` in the project says why` });
answer()
  .catch(failure)
  .then((result) => process.stdout.write(JSON.stringify(result)));
