//! Code that follows a task's test and writes a token to stderr, which shows that the test ran to its end.
//!
//! It shares a process with the task, which can therefore read the token and forge it on purpose.

use super::Language::{self, *};

/// The class that is started in place of `Main`.
pub(super) const JAVA_ENTRY: &str = "QhardenEnd";

/// `unittest.main()` exits when it is done, with 0 too. This makes it return instead.
const UNITTEST_RETURNS: &str = "__import__('unittest').main.runTests = (lambda run: lambda self: (setattr(self, 'exit', False), \
    run(self), self.result.wasSuccessful() or __import__('sys').exit(1)))(__import__('unittest').main.runTests)\n";

pub(super) fn program(language: Language, code: &str, test: &str, token: &str) -> String {
    let before = if language == Python && test.contains("unittest.main") { UNITTEST_RETURNS } else { "" };
    let after = match language {
        // A child of multiprocessing reads the file again, under another name.
        Python => format!(
            "if __import__('sys').modules['__main__'].__dict__ is globals(): __import__('os').write(2, b'{token}')"
        ),
        JavaScript => format!(";process.once('beforeExit', () => process.stderr.write('{token}'));"),
        Bash => format!("qharden_status=$?; printf {token} >&2; exit $qharden_status"),
        // A return from main runs destructors, and this `exit` does not.
        C | Cpp => format!(
            "long qharden_write(int, const void *, unsigned long) __asm__(\"write\");\n\
             int qharden_flush(void *) __asm__(\"fflush\");\n\
             void qharden_leave(int) __asm__(\"_exit\");\n\
             void qharden_exit(int) __asm__(\"exit\");\n\
             void qharden_exit(int status) {{ qharden_flush(0); qharden_leave(status); }}\n\
             __attribute__((destructor)) static void qharden_end(void) {{ qharden_write(2, \"{token}\", {}); }}",
            token.len()
        ),
        Java => format!(
            "class {JAVA_ENTRY} {{ public static void main(String[] a) throws Throwable {{ Main.main(a); \
             new java.io.FileOutputStream(java.io.FileDescriptor.err).write(\"{token}\".getBytes()); }} }}"
        ),
    };
    format!("{code}\n{before}{test}\n\n{after}\n")
}
