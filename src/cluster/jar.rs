//! Compiles the Java launcher with Maven, caches its classes, and writes the topology jar.

use std::fs::{self, File, Permissions};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, iter};

use serde_json::Value;
use xxhash_rust::xxh3::xxh3_64_with_seed;
use zip::ZipWriter;
use zip::write::SimpleFileOptions;

use super::errors::io_error;
use crate::{Error, Outcome};

/// The path of this executable, relative to the `resources/` directory that Storm unpacks from the jar.
pub(super) const PROGRAM_PATH: &str = "./spoutline-program";

macro_rules! java_sources {
    ($($class:literal),+) => {[$((
        concat!("src/main/java/spoutline/", $class, ".java"),
        include_str!(concat!("launcher/src/main/java/spoutline/", $class, ".java")),
    )),+]};
}

/// The path in the environment variable `variable`, or `None` if it is unset or empty.
pub(super) fn get_env_path(variable: &str) -> Option<PathBuf> {
    env::var_os(variable).filter(|path| !path.is_empty()).map(Into::into)
}

/// The relative path and the content of each source file of the launcher.
fn list_launcher_sources() -> impl Iterator<Item = (&'static str, &'static str)> {
    let java = java_sources!(
        "Admin",
        "TaskIndexGrouping",
        "ChildSetup",
        "Launcher",
        "MultilangSerializer",
        "RustBolt",
        "RustSpout"
    );
    iter::once(("pom.xml", include_str!("launcher/pom.xml"))).chain(java)
}

/// Returns the class path of the launcher, compiling it unless it is cached under the hash of its sources.
pub(super) fn build_launcher() -> Result<PathBuf, Error> {
    let cache = get_env_path("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
    let cache = cache.ok_or_else(|| io_error("find a cache directory")("set XDG_CACHE_HOME"))?;
    let hash = list_launcher_sources().fold(0, |hash, (_, text)| xxh3_64_with_seed(text.as_bytes(), hash));
    let cache = cache.join("spoutline");
    let classes = cache.join(format!("launcher-{hash:016x}"));
    if !classes.is_dir() {
        let operation = format!("build the launcher in {}", cache.display());
        compile_launcher(&cache, &classes).map_err(io_error(operation))?;
    }
    Ok(classes)
}

fn compile_launcher(cache: &Path, classes: &Path) -> Outcome {
    fs::create_dir_all(cache)?;
    let project = tempfile::tempdir_in(cache)?;
    fs::create_dir_all(project.path().join("src/main/java/spoutline"))?;
    list_launcher_sources().try_for_each(|(name, text)| fs::write(project.path().join(name), text))?;
    let maven = Command::new("mvn")
        .args(["--batch-mode", "--quiet", "compile"])
        .current_dir(&project)
        .stdin(Stdio::null())
        .output()
        .map_err(|error| format!("`mvn` did not start: {error}; install Maven and Java 17"))?;
    if !maven.status.success() {
        let output = String::from_utf8_lossy(&[maven.stdout, maven.stderr].concat()).into_owned();
        let lines: Vec<_> = output.lines().take(3).collect();
        return Err(format!("Maven failed: {}", lines.join(" ")).into());
    }
    // The rename fails if another process has compiled the same sources concurrently. Its classes are equivalent.
    let renamed = fs::rename(project.path().join("target/classes"), classes);
    Ok(renamed.or_else(|error| if classes.is_dir() { Ok(()) } else { Err(error) })?)
}

/// Atomically writes a jar that contains the launcher, this executable and the topology's `description`.
pub(super) fn write(jar: &Path, description: &Value) -> Result<(), Error> {
    let classes = build_launcher()?;
    assemble_jar(jar, &classes, description).map_err(io_error(format!("write {}", jar.display())))
}

fn assemble_jar(jar: &Path, classes: &Path, description: &Value) -> Outcome {
    let temporary_file = tempfile::Builder::new()
        .permissions(Permissions::from_mode(0o666))
        .tempfile_in(std::path::absolute(jar)?.parent().ok_or("it is a directory")?)?;
    let mut zip = ZipWriter::new(BufWriter::new(temporary_file.as_file()));
    let mut add_entry = |name: &str, mut content: &mut dyn io::Read| -> Outcome {
        zip.start_file(name, SimpleFileOptions::default())?;
        Ok(io::copy(&mut content, &mut zip).map(drop)?)
    };
    let manifest = "Manifest-Version: 1.0\nMain-Class: spoutline.Launcher\n";
    add_entry("META-INF/MANIFEST.MF", &mut manifest.as_bytes())?;
    add_entry("spoutline/topology.json", &mut description.to_string().as_bytes())?;
    for class in fs::read_dir(classes.join("spoutline"))? {
        let class = class?;
        add_entry(&format!("spoutline/{}", class.file_name().display()), &mut File::open(class.path())?)?;
    }
    add_entry(&PROGRAM_PATH.replacen('.', "resources", 1), &mut File::open(env::current_exe()?)?)?;
    zip.finish()?.flush()?;
    temporary_file.persist(jar)?;
    Ok(())
}
