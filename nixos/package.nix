{ lib, python3Packages }:

let
  inherit (builtins.fromTOML (builtins.readFile ../pyproject.toml)) project;

  # "pyjwt[crypto]>=2.10" is the package pyjwt with its extra `crypto`. nixpkgs writes a name's dots as dashes.
  packagesFor =
    requirement:
    let
      parts = builtins.match "([a-z0-9._-]+)([[]([a-z]+)])?.*" requirement;
      package = python3Packages.${builtins.replaceStrings [ "." ] [ "-" ] (builtins.elemAt parts 0)};
      extra = builtins.elemAt parts 2;
    in
    [ package ] ++ (if extra == null then [ ] else package.optional-dependencies.${extra});
in
python3Packages.buildPythonApplication {
  pname = project.name;
  version = builtins.head (
    builtins.match ''.*__version__ = "([^"]+)".*'' (builtins.readFile ../narc/__init__.py)
  );
  src = ../.;
  pyproject = true;

  build-system = [ python3Packages.hatchling ];
  dependencies = builtins.concatMap packagesFor project.dependencies;
  pythonImportsCheck = [ "narc.cli" ];

  meta = {
    inherit (project) description;
    license = lib.licenses.mit;
    mainProgram = "narc";
  };
}
