//! Debian's DokuWiki on PHP's own server, with pages that only its one user may read.

use std::{
    fs,
    process::{Command, Stdio},
};

use tempfile::TempDir;

use super::servers::{Process, free_port};

pub const USER: &str = "ada";
pub const PASSWORD: &str = "secret";
const PASSWORD_MD5: &str = "5ebe2294ecd0e0f08eab7690d2a6ee69";

pub struct DokuWiki {
    port: u16,
    _process: Process,
    folder: TempDir,
}

impl DokuWiki {
    /// Each page is a name and its text.
    pub fn start(pages: impl IntoIterator<Item = (String, String)>) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let at = folder.path().display();
        let write = |name: &str, text: &str| fs::write(folder.path().join(name), text).unwrap();
        for name in
            "attic cache index locks log media media_attic media_meta meta pages sessions tmp"
                .split(' ')
        {
            fs::create_dir(folder.path().join(name)).unwrap();
        }
        write(
            "prepend.php",
            &format!("<?php define('DOKU_CONF', '{at}/');"),
        );
        let settings =
            format!("'savedir' => '{at}', 'useacl' => 1, 'updatecheck' => 0, 'dnslookups' => 0");
        write(
            "local.php",
            &format!("<?php $conf = [{settings}] + ($conf ?? []);"),
        );
        write("acl.auth.php", "* @ALL 0\n* @user 1\n");
        write(
            "users.auth.php",
            &format!("{USER}:{PASSWORD_MD5}:Ada:ada@wiki.test:user\n"),
        );
        for (name, text) in pages {
            write(&format!("pages/{name}.txt"), &text);
        }
        let port = free_port();
        let mut command = Command::new("php");
        command
            .args(["-d", &format!("auto_prepend_file={at}/prepend.php")])
            .args(["-d", &format!("session.save_path={at}/sessions")])
            .args([
                "-S",
                &format!("127.0.0.1:{port}"),
                "-t",
                "/usr/share/dokuwiki",
            ])
            .stderr(Stdio::null());
        Self {
            port,
            _process: Process::serve(&mut command, port),
            folder,
        }
    }

    pub fn url(&self, page: &str) -> String {
        format!("http://127.0.0.1:{}/doku.php?id={page}", self.port)
    }

    /// Ends every login.
    pub fn log_out(&self) {
        fs::remove_file(self.folder.path().join("meta/_htcookiesalt2")).unwrap();
        for session in fs::read_dir(self.folder.path().join("sessions")).unwrap() {
            fs::remove_file(session.unwrap().path()).unwrap();
        }
    }
}
