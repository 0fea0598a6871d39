//! Keeps compiled kernels in the user's cache folder, so that a second start need not compile.

use std::io::Write;
use std::path::{Path, PathBuf};

use terrace_model::Result;

pub(crate) fn folder() -> Option<PathBuf> {
    Some(dirs::cache_dir()?.join("terrace").join("kernels"))
}

/// The code for `inputs`, which are all that decides it. A file holds the code and then its hash; one
/// that is damaged or cannot be written costs only the compilation.
pub(crate) fn cached(
    folder: Option<&Path>,
    inputs: &str,
    compile: impl FnOnce() -> Result<Vec<u8>>,
) -> Result<Vec<u8>> {
    let Some(folder) = folder else { return compile() };
    let path = folder.join(format!("v1-{}.cubin", blake3::hash(inputs.as_bytes())));
    let stored = std::fs::read(&path).unwrap_or_default();
    if let Some((code, _)) =
        stored.split_last_chunk().filter(|(code, hash)| blake3::hash(code) == **hash)
    {
        return Ok(code.to_vec());
    }
    let code = compile()?;
    let save = || -> std::io::Result<()> {
        std::fs::create_dir_all(folder)?;
        let mut file = tempfile::NamedTempFile::new_in(folder)?;
        file.write_all(&[&code[..], blake3::hash(&code).as_bytes()].concat())?;
        file.persist(&path).map(drop).map_err(Into::into)
    };
    if let Err(error) = save() {
        tracing::debug!("the kernels were not kept in {}: {error}", folder.display());
    }
    Ok(code)
}

#[cfg(test)]
mod tests {
    use super::cached;

    #[test]
    fn code_is_compiled_again_only_for_other_inputs_or_a_damaged_file() {
        let folder = tempfile::tempdir().unwrap();
        let get =
            |inputs, fresh: u8| cached(Some(folder.path()), inputs, || Ok(vec![fresh])).unwrap()[0];
        assert_eq!([get("a", 1), get("a", 2), get("b", 3)], [1, 1, 3]);
        for file in folder.path().read_dir().unwrap() {
            std::fs::write(file.unwrap().path(), [9; 33]).unwrap();
        }
        assert_eq!([get("a", 4), get("a", 5)], [4, 4]);
    }
}
