# Just enough of nixpkgs to evaluate the flake. It checks no option's type or name.
# `settings` is JSON: a list of a machine's own settings.
{ settings }:

let
  inherit (builtins) foldl' isAttrs listToAttrs mapAttrs;
  flake = (import ../../flake.nix).outputs {
    self = flake;
    nixpkgs = { inherit lib; legacyPackages.x86_64-linux = pkgs; };
  };

  genAttrs = names: f: listToAttrs (map (name: { inherit name; value = f name; }) names);
  merge = a: b: a // mapAttrs (name: value: if isAttrs value && a ? ${name} then merge a.${name} value else value) b;
  unset = "unset by mkIf";
  prune =
    value:
    if isAttrs value && !(value ? __toString) then
      mapAttrs (_: prune) (removeAttrs value (builtins.filter (name: value.${name} == unset) (builtins.attrNames value)))
    else
      value;

  lib = {
    inherit genAttrs;
    mkOption = option: option;
    mkEnableOption = _: { default = false; };
    mkIf = condition: value: if condition then value else unset;
    mkDefault = value: value;
    optional = condition: value: if condition then [ value ] else [ ];
    escapeShellArgs = arguments: toString (map (each: "'${builtins.replaceStrings [ "'" ] [ "'\\''" ] each}'") arguments);
    licenses.mit = "MIT";
  };

  pkgs = genAttrs [ "cni-plugins" "nftables" "nomad-driver-podman" "qemu_kvm" ] (name: "/nix/${name}") // {
    runCommand = _: _: script: "«${script}»";
    callPackage = file: _: import file { inherit lib python3Packages; };
  };

  # A new dependency fails the evaluation until it is added here. First see that nixpkgs has it under that name.
  python3Packages =
    genAttrs [
      "aiohttp" "click" "cronsim" "dnspython" "hatchling" "ijson" "prometheus-client" "pydantic" "pydantic-settings"
      "pyhcl" "qemu-qmp" "rich" "structlog" "tenacity" "tzdata" "yarl"
    ] (name: name)
    // {
      pyjwt = { outPath = "pyjwt"; optional-dependencies.crypto = [ "cryptography" ]; };
      buildPythonApplication = package: removeAttrs package [ "src" ] // { __toString = _: "/nix/narc"; };
    };

  module = import flake.nixosModules.node { inherit lib pkgs; config = machine; };
  machine = foldl' merge {
    services.narc.node = mapAttrs (_: option: option.default) module.options.services.narc.node;
    services.nomad = { enable = true; dropPrivileges = false; };
    networking.nftables.enable = false;
  } (builtins.fromJSON settings);
in
{
  config = if module.config == unset then { } else prune module.config;
  package = removeAttrs flake.packages.x86_64-linux.default [ "__toString" ];
}
