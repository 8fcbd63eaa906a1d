//! Where secrets live, and which variables hold one or steer a program.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

/// Where keys and tokens live in a home.
pub const SECRETS: [&str; 14] = [
    ".ssh",
    ".aws",
    ".azure",
    ".gnupg",
    ".kube",
    ".docker",
    ".config",
    ".netrc",
    ".npmrc",
    ".pypirc",
    ".git-credentials",
    ".password-store",
    ".mozilla",
    ".vault-token",
];

/// Whether this real path is somebody's home, or holds homes. `own` is the caller's.
pub fn holds_a_home(path: &Path, own: Option<&PathBuf>) -> bool {
    ["/home", "/root"].map(Path::new).contains(&path)
        || path.parent() == Some(Path::new("/home"))
        || own.is_some_and(|home| home.starts_with(path))
}

/// Whether this variable makes the loader run a library of its choice in every program.
pub fn injects_code(name: &OsStr) -> bool {
    name == "LD_PRELOAD" || name == "LD_AUDIT"
}

/// Whether this variable decides which code the loader, an interpreter or a common tool runs.
pub fn steers(name: &OsStr) -> bool {
    const STARTS: &str =
        "LD_ BASH_FUNC_ GIT_CONFIG LUA_ PERL5 NPM_CONFIG_ npm_config_ DOTNET_STARTUP CORECLR_";
    const NAMES: &str = "PATH HOME XDG_CONFIG_HOME GLIBC_TUNABLES GCONV_PATH LOCPATH NLSPATH OPENSSL_CONF OPENSSL_ENGINES \
        OPENSSL_MODULES PYTHONPATH PYTHONHOME PYTHONSTARTUP PYTHONINSPECT PYTHONUSERBASE PYTHONBREAKPOINT PYTHONWARNINGS \
        PYTHONPLATLIBDIR PYTHONPYCACHEPREFIX PYTHONEXECUTABLE PYTHON_PRESITE PYTEST_PLUGINS PYTEST_ADDOPTS NODE_OPTIONS \
        NODE_PATH NODE_REPL_EXTERNAL_MODULE BASH_ENV ENV SHELLOPTS BASHOPTS PS4 PROMPT_COMMAND IFS ZDOTDIR PERLLIB \
        RUBYOPT RUBYLIB GEM_HOME GEM_PATH JAVA_TOOL_OPTIONS _JAVA_OPTIONS JDK_JAVA_OPTIONS JDK_JAVAC_OPTIONS CLASSPATH \
        PHPRC PHP_INI_SCAN_DIR GCC_EXEC_PREFIX COMPILER_PATH GOFLAGS RUSTC_WRAPPER GIT_EXEC_PATH GIT_SSH GIT_SSH_COMMAND \
        GIT_EXTERNAL_DIFF GIT_ASKPASS LIBRARY_PATH CPATH C_INCLUDE_PATH CPLUS_INCLUDE_PATH MAKEFLAGS MAKEFILES RUSTFLAGS \
        JAVA_HOME AWKPATH NODE_COMPILE_CACHE";
    let name = name.to_string_lossy();
    STARTS.split(' ').any(|start| name.starts_with(start))
        || NAMES.split_whitespace().any(|known| known == name)
}

/// Whether this looks like a key, a token or a password, by how its issuer starts it or by the variable's name.
pub fn is_credential(name: &OsStr, value: &OsStr) -> bool {
    const ISSUED: &str =
        "AKIA ASIA AIza ghp_ gho_ ghs_ ghu_ github_pat_ glpat- sk- sk_live_ xoxb- xoxp- hf_ npm_ pypi- eyJ";
    const WORDS: [&str; 9] =
        ["SECRET", "TOKEN", "PASSWORD", "PASSWD", "PASSPHRASE", "KEY", "APIKEY", "CREDENTIAL", "CREDENTIALS"];
    const STAND_INS: [&str; 6] = ["placeholder", "dummy", "unused", "changeme", "not-needed", "disabled"];
    let (name, value) = (name.to_string_lossy().to_uppercase(), value.to_string_lossy());
    let is_issued = value.len() >= 20 && ISSUED.split(' ').any(|start| value.starts_with(start));
    let login = value.split_once("://").and_then(|(_, rest)| rest.split('/').next()?.rsplit_once('@'));
    let is_named = name.split('_').any(|word| WORDS.contains(&word)) || name.ends_with("PASSWORD");
    let is_setting = value.len() < 8
        || value.starts_with('/')
        || value.parse::<u64>().is_ok()
        || STAND_INS.iter().any(|word| value.to_lowercase().contains(word));
    is_issued
        || value.contains("PRIVATE KEY-----")
        || login.is_some_and(|(login, _)| login.contains(':'))
        || (is_named && !is_setting)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_credential_is_told_from_a_setting() {
        for (name, value, is_one) in [
            ("ID", "AKIA0000000000000000", true),
            ("aws_secret_access_key", "abcd/efgh/ijkl", true),
            ("DATABASE_URL", "postgres://app:word@db/name", true),
            ("DATABASE_URL", "postgres://app@db/name", false),
            ("TOKENIZERS_PARALLELISM", "something", false),
            ("MAX_TOKEN", "100000000", false),
            ("SSL_KEY_FILE", "/data/key.pem", false),
            ("OPENAI_API_KEY", "placeholder", false),
        ] {
            assert_eq!(is_credential(name.as_ref(), value.as_ref()), is_one, "{name}={value}");
        }
    }
}
